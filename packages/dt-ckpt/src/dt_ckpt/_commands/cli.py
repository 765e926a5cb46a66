"""The ``dt-ckpt`` command."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import pickle
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from .._core.checkpoint import Checkpoint, size_on_disk
from .._core.errors import CorruptCheckpointError, truncated_list
from .._core.foreign import ForeignFormatError
from .._core.lookup import latest, list_checkpoints
from .._core.optional import require
from .._core.paths import local_path
from .._torch_files.run_format.format import (
    LOCK,
    checksum_file,
    is_url,
    live_job_in,
    may_be_in_a_mirror,
    outline,
    private_part,
)
from .._torch_files.verify import is_model_folder, verify

# Commands import torch and requests only if they need them, so that `ls` and `verify` start at once.


class _Result(NamedTuple):
    data: object  # for --json
    lines: list[str]  # for people
    status: int = 0


class _Verified(NamedTuple):
    path: str
    status: str
    message: str = ""


class _Listed(NamedTuple):
    step: int
    path: str
    size: int
    modified: float
    metric: float | None


def _is_run_folder(path: str) -> bool:
    """Whether it is a folder of checkpoints, and not itself one."""
    if not os.path.isdir(path) or checksum_file(path):
        return False
    try:
        return not is_model_folder(path) or latest(path) is not None
    except ValueError:  # numbered files beside a model
        return False


def _load(path: str, trust: bool) -> object:
    from .._torch_files.load import load, newest_in

    if _is_run_folder(path) and (newest := newest_in(path)):  # also where a final model lies beside the checkpoints
        path = str(newest.path)
    return load(path, trust=trust)


def _stored_metric(checkpoint: Checkpoint) -> float | None:
    try:
        return private_part(outline(checkpoint.path), checkpoint.step)["metric"]
    except Exception:  # damaged, or another tool's: it is listed all the same
        return None


def _in_words(seconds: int) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length} {unit}"
    return f"{seconds} s"


def _listed_in_folder(folder: str, pattern: str | None) -> Iterator[_Listed]:
    os.listdir(folder)  # a mistyped folder is an error here
    for checkpoint in list_checkpoints(folder, pattern):
        metric = _stored_metric(checkpoint)
        with contextlib.suppress(FileNotFoundError):  # pruned meanwhile
            size, modified = size_on_disk(checkpoint.path), checkpoint.path.stat().st_mtime
            yield _Listed(checkpoint.step, str(checkpoint.path), size, modified, metric)


def _listed_in_mirror(address: str) -> list[_Listed]:
    require("A mirror", "_mirror")
    from .._mirror import reading, stores

    if not (found := reading.find(address)):
        raise FileNotFoundError(f"{stores.open_store(address).name} is not a mirror, or no run has used it yet.")
    mirror, entries = found
    return [_Listed(each.step, f"{mirror.name}/{each.name}", each.size, each.time, each.metric) for each in entries]


def _ls(args: argparse.Namespace) -> _Result:
    is_mirror = may_be_in_a_mirror(args.folder)
    listed = _listed_in_mirror(args.folder) if is_mirror else list(_listed_in_folder(args.folder, args.pattern))
    rows, lines = [], []
    held_by = live_job_in(Path(args.folder))
    for step, path, size, modified, metric in listed:
        age = max(0, round(time.time() - modified))
        row = {"step": step, "path": path, "bytes": size, "metric": metric, "age_seconds": age, "held_by": held_by}
        line = f"{step:>10}  {size / 2**20:10.1f} MiB  {_in_words(age):>7} ago  {path}"
        if metric is not None:
            line += f"  metric {metric:.6g}"
            if not math.isfinite(metric):  # strict JSON has no such number, so it becomes text
                row["metric"] = json.dumps(metric)
        rows.append(row)
        lines.append(line)
    if held_by is not None:
        lines.append(f"A live job holds this folder: {held_by}.")
    elif Path(args.folder, LOCK).exists():
        lines.append("No live job holds this folder's lock.")
    return _Result(rows, lines)


def _show(args: argparse.Namespace) -> _Result:
    from .inspection import contents

    values = contents(_load(args.path, args.trust), args.entry)
    return _Result(values, [f"{key}: {value}" for key, value in values.items()])


def _verify_one(name: str, get_file: AbstractContextManager[str | os.PathLike[str]]) -> _Verified:
    try:
        with get_file as path:
            has_checksums = verify(path)
    except ForeignFormatError as error:
        return _Verified(name, "unreadable", str(error))
    except CorruptCheckpointError as error:
        return _Verified(name, "damaged", str(error))
    except OSError as error:
        return _Verified(name, "unreadable", str(error))
    if has_checksums:
        return _Verified(name, "valid")
    return _Verified(name, "unverifiable", "its format has no checksums")


def _verify_all(given: str, pattern: str | None) -> list[_Verified]:
    if may_be_in_a_mirror(given):
        require("A mirror", "_mirror")
        from .._mirror import reading, stores

        if (found := reading.find(given)) and found[1]:
            mirror, entries = found
            return [_verify_one(f"{mirror.name}/{entry.name}", mirror.copy_of(entry)) for entry in entries]
        return [_verify_one(stores.open_store(given).name, reading.local_copy(given))]
    checkpoints = list_checkpoints(given, pattern) if _is_run_folder(given) else []
    paths = [str(path) for _, path in checkpoints] or [given]
    return [_verify_one(path, contextlib.nullcontext(path)) for path in paths]


def _verify(args: argparse.Namespace) -> _Result:
    results = [result for given in args.paths for result in _verify_all(given, args.pattern)]
    lines = []
    for result in results:
        detail = f" ({result.message})" if result.message else ""
        lines.append(f"{result.path}: {result.status}{detail}")
    ok = all(result.status in ("valid", "unverifiable") for result in results)
    return _Result([result._asdict() for result in results], lines, 0 if ok else 1)


def _diff(args: argparse.Namespace) -> _Result:
    from .inspection import differences

    found = differences(_load(args.first, args.trust), _load(args.second, args.trust), args.entry)
    notes = [f"config: {mention['key']}: {mention['how']}" for mention in found["config"]]
    if count := found.get("not_compared"):
        notes.append(f"not compared, since the files have different format versions: {count} values")
    if found["differences"] == 0:
        return _Result(found, ["the state is identical", *notes] if notes else ["identical"])
    lines = [f"{found['differences']} values differ"]
    for entry, summary in found["entries"].items():
        largest = "" if summary["largest"] is None else f", by up to {summary['largest']}"
        lines.append(f"  {entry}: {summary['differences']} of {summary['values']}{largest}")
    for label, mention in (("first", found["first"]), ("largest", found["largest"])):
        if mention is not None:
            lines.append(f"{label}: {mention['key']}: {mention['how']}")
    return _Result(found, [*lines, *notes], 1)


def _running_commands(run: Callable[[argparse.Namespace], _Result]) -> Callable[[argparse.Namespace], _Result]:
    """For ``check`` and ``compare``, whose status 2 says that there is no answer."""

    def guarded(args: argparse.Namespace) -> _Result:
        require("This command", "_check")
        from .._check.runs import RunError

        for number in (signal.SIGTERM, signal.SIGHUP):  # so that the command's processes are ended first
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must last
                signal.signal(number, signal.default_int_handler)
        try:
            return run(args)
        except (RunError, OSError) as error:
            print(f"dt-ckpt {args.command}: {error}", file=sys.stderr)
            return _Result({"error": str(error)}, [], 2)
        except KeyboardInterrupt:
            return _Result({"error": "interrupted"}, [], 130)

    return guarded


@_running_commands
def _check(args: argparse.Namespace) -> _Result:
    from .._check import check, report, runs

    if not any("{out}" in word for word in args.words):
        raise runs.RunError(
            "The command has no {out}. Put that where it takes the run's folder. If it saves into its working "
            "directory, begin it with: env -C {out}"
        )
    if (args.saves is not None and args.saves < 2) or not args.timeout > 0:
        raise runs.RunError("--saves must be 2 or more, and --timeout more than 0.")
    findings = check.check(
        args.words,
        resume_with=args.resume_with,
        resume_at=args.resume_at,
        saves=args.saves,
        ignore=args.ignore,
        timeout=args.timeout,
    )
    return _Result(report.as_json(findings), report.as_lines(findings), 0 if findings.outcome == "exact" else 1)


@_running_commands
def _compare(args: argparse.Namespace) -> _Result:
    from .._check import compare, runs

    if not (args.first and args.second) or (args.steps is not None and args.steps < 1) or not args.timeout > 0:
        raise runs.RunError("Neither command may be empty, and --steps and --timeout must be more than 0.")
    commands = [["env", *words] if "=" in words[0] else words for words in (args.first, args.second)]  # A=1 python ...
    found = compare.compare(commands, steps=args.steps, one_at_a_time=args.one_at_a_time, timeout=args.timeout)
    return _Result(found.as_json(), found.as_lines(), ["equal", "different", "not deterministic"].index(found.verdict))


def _rollback(args: argparse.Namespace) -> _Result:
    require("This command", "_history")
    from .._history.changing import roll_back

    done = roll_back(args.folder, args.step, args.mirror)
    lines = [f"The run continues from step {done.step} at its next start."]
    if done.set_aside:
        lines.append(f"These steps have been set aside: {truncated_list(done.set_aside)}.")
    if done.mirror:
        lines.append(f"The mirror {done.mirror} has been rolled back too.")
    return _Result(done._asdict(), lines)


def _fork(args: argparse.Namespace) -> _Result:
    require("This command", "_history")
    from .._history.changing import fork

    done = fork(args.folder, args.new, args.step)
    line = f"{done.path} is a new run that continues from step {done.step}. If it is to have a mirror, give it its own."
    return _Result(done._asdict(), [line])


def _export(args: argparse.Namespace) -> _Result:
    from .inspection import export

    if args.output.suffix != ".safetensors" or args.output.resolve() == Path(args.path).resolve():
        raise ValueError(f"The output must be another file, named *.safetensors; got {args.output}.")
    count = export(_load(args.path, args.trust), args.entry, args.output)
    return _Result({"path": str(args.output), "tensors": count}, [f"wrote {count} tensors to {args.output}"])


def _fetch(args: argparse.Namespace) -> _Result:
    require("This command", "_download")
    from .._download.download import download

    path = download(args.urls, args.output, hash=args.hash, headers=dict(args.header), connections=args.connections)
    return _Result({"path": str(path)}, [str(path)])


def _path(text: str) -> Path:
    try:
        return Path(local_path(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _path_or_url(text: str) -> str:
    return text if is_url(text) else str(_path(text))


def _steps(text: str) -> list[int] | str:
    try:
        return text if text == "all" else [int(step) for step in text.replace(",", " ").split() or [""]]
    except ValueError:
        raise argparse.ArgumentTypeError("write steps as 10,20 or as all") from None


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError("write a header as 'Name: value'")
    return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dt-ckpt", epilog="Exit status: 0 good, 1 bad or different, 2 usage.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, run: Callable[[argparse.Namespace], _Result], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        command.add_argument("--json", action="store_true", help="print JSON")
        return command

    pattern_help = "which names to take, like 'model_{step}.pt'"
    entry_help = "only this entry, such as model or model.head; it may be repeated"
    trust_help = "load any class; this can run code"

    command = add_command("ls", _ls, "list a folder's checkpoints by step")
    command.add_argument("folder", type=_path_or_url)
    command.add_argument("--pattern", help=pattern_help)

    command = add_command("verify", _verify, "check checkpoints, or all of those in a run's folder")
    command.add_argument("paths", type=_path_or_url, nargs="+")
    command.add_argument("--pattern", help=pattern_help)

    command = add_command(
        "show", _show, "print a checkpoint's keys, shapes and values; a run's folder means its newest"
    )
    command.add_argument("path", type=_path_or_url)
    command.add_argument("--trust", action="store_true", help=trust_help)
    command.add_argument("--entry", action="append", default=[], help=entry_help)

    command = add_command("diff", _diff, "sum up the differences by entry, and name the first and the largest")
    command.add_argument("first", type=_path_or_url)
    command.add_argument("second", type=_path_or_url)
    command.add_argument("--trust", action="store_true", help=trust_help)
    command.add_argument("--entry", action="append", default=[], help=entry_help)

    command = add_command("rollback", _rollback, "have a stopped run continue from an earlier step; nothing is deleted")
    command.add_argument("folder", type=_path_or_url, help="the run's folder, or its mirror")
    command.add_argument("--step", type=int, required=True)
    command.add_argument("--mirror", type=_path_or_url, help="the default is the one that the folder has last used")

    command = add_command("fork", _fork, "make a new run with one checkpoint of another, and its metrics up to there")
    command.add_argument("folder", type=_path_or_url, help="the run's folder, or its mirror")
    command.add_argument("new", type=_path, help="the new run's folder")
    command.add_argument("--step", type=int, required=True)

    command = add_command("check", _check, "run a script unbroken and resumed, and name the state that it forgot")
    command.add_argument("words", nargs="+", metavar="command", help="after --, with {out} for the run's folder")
    command.add_argument(
        "--resume-with",
        type=shlex.split,
        default=[],
        metavar="WORDS",
        help="added for a resume; {save} is the save's path",
    )
    command.add_argument("--resume-at", type=_steps, metavar="STEPS", help="the saves to resume from: 10,20 or all")
    command.add_argument("--ignore", action="append", default=[], metavar="NAME", help="a variable that may be lost")
    command.add_argument("--saves", type=int, help="after which the unbroken run is ended")
    command.add_argument("--timeout", type=float, default=600, help="seconds for each start (default: 600)")

    command = add_command("compare", _compare, "run two commands, and name the first operation in which they differ")
    command.add_argument("first", type=shlex.split, help="in quotes, with {out} for the run's folder")
    command.add_argument("second", type=shlex.split)
    command.add_argument("--steps", type=int, help="after which to end (default: when the commands do)")
    command.add_argument("--one-at-a-time", action="store_true", help="for commands that cannot run side by side")
    command.add_argument("--timeout", type=float, default=600, help="seconds for each start (default: 600)")

    command = add_command("export", _export, "write one entry's weights as safetensors")
    command.add_argument("path", type=_path_or_url)
    command.add_argument("output", type=_path)
    command.add_argument("--trust", action="store_true", help=trust_help)
    command.add_argument("--entry", help="the entry to export (default: model)")

    command = add_command("fetch", _fetch, "download a file and print its path")
    command.add_argument("urls", nargs="+", metavar="url", help="the URL, then any fallback URLs")
    command.add_argument("-o", "--output", help="the file's path (default: in the cache)")
    command.add_argument("--hash", help="algo:hex, or a bare MD5, SHA-1 or SHA-256 digest")
    command.add_argument("-H", "--header", type=_header, action="append", default=[], help="'Name: value'")
    command.add_argument("--connections", type=int, default=8)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        result: _Result = args.run(args)
    except (OSError, ValueError, RuntimeError, ImportError, pickle.UnpicklingError) as error:
        print(f"dt-ckpt {args.command}: {error}", file=sys.stderr)
        result = _Result({"error": str(error)}, [], 1)
    lines = [json.dumps(result.data, indent=2)] if args.json else result.lines
    text = "".join(f"{line}\n" for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return result.status
