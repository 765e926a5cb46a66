"""The resume check on ranks from the fork server, since five real starts take a quarter of a minute."""

import json
import os
import runpy
import sys

from dt_ckpt._check import check, probe, report
from dt_ckpt._check.records import ENVIRONMENT_VARIABLE, Records, RunSettings
from dt_ckpt._check.runs import Runner

from ...ranks import patch


def _script(rank, words):
    patch(probe, "_WAIT_TO_BE_KILLED_SECONDS", 0.1)
    sys.argv = words
    sys.path.insert(0, os.path.dirname(words[0]))
    runpy.run_path(words[0], run_name="__main__")


def check_forked(ranks, monkeypatch, words, size=1):
    """The JSON, and the text."""

    def start(self, title, saves):
        self._starts += 1
        records = Records(self._scratch / str(self._starts))
        records.folder.mkdir()
        self.out.mkdir(exist_ok=True)
        env = {ENVIRONMENT_VARIABLE: json.dumps(RunSettings(str(self.out), str(records.folder), saves))}
        for outcome in ranks.outcomes(size, _script, self._command, group=False, env=lambda _: env):
            assert not outcome.error, outcome.error
        return records

    monkeypatch.setattr(Runner, "start", start)
    findings = check.check([str(word) for word in words], saves=3, timeout=60)
    return report.as_json(findings), "\n".join(report.as_lines(findings))
