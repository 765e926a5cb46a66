"""The resume check on ranks from the fork server, since each real start takes several seconds."""

import os
import runpy
import sys
import types
import warnings

from dt_ckpt._check import check, compare, probe, report
from dt_ckpt._check.records import ENVIRONMENT_VARIABLE
from dt_ckpt._check.runs import Runner

from ...ranks import patch


def run_script(rank, words, is_checked=True):
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # after a save on an epoch's last batch
    sys.argv = words
    sys.path.insert(0, os.path.dirname(words[0]))
    if is_checked:
        patch(probe, "_WAIT_TO_BE_KILLED_SECONDS", 0.05 if os.environ["WORLD_SIZE"] == "1" else 1)
        sys.modules["dt_ckpt_check"] = types.SimpleNamespace(probe=probe.install())
    runpy.run_path(words[0], run_name="__main__")


def _fork_the_commands(ranks, monkeypatch, size):
    def run(self, words, settings, records):
        env = {ENVIRONMENT_VARIABLE: settings}
        outcomes = ranks.outcomes(size, run_script, words, group=False, env=lambda _: env, until_first=True)
        (self._scratch / "output").write_text("".join(outcome.output + outcome.error for outcome in outcomes))
        return int(any(outcome.error or outcome.status for outcome in outcomes))

    monkeypatch.setattr(Runner, "_run", run)


def compare_forked(ranks, monkeypatch, first, second, size=1, steps=None):
    """The JSON, and the text."""
    _fork_the_commands(ranks, monkeypatch, size)
    commands = [list(map(str, words)) for words in (first, second)]
    found = compare.compare(commands, steps=steps, one_at_a_time=True, timeout=60)
    return found.as_json(), "\n".join(found.as_lines())


def check_forked(ranks, monkeypatch, words, size=1, **options):
    """The JSON, and the text."""
    _fork_the_commands(ranks, monkeypatch, size)
    findings = check.check([str(word) for word in words], timeout=60, **options)
    return report.as_json(findings), "\n".join(report.as_lines(findings))
