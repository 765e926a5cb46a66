"""Reads the step from a checkpoint's name, as the many tools write it."""

from __future__ import annotations

import enum
import fnmatch
import functools
import os
import re
from typing import NamedTuple

_FLAGS = re.IGNORECASE | re.VERBOSE | re.DOTALL
_UNFINISHED = (".tmp", ".part")
_EXTENSION = re.compile(r"\. (?: pt | pth | ckpt | bin | safetensors ) (?: \.tar )? \Z", _FLAGS)  # .pt, .pth.tar
_OTHER_FRAMEWORK = re.compile(  # cp-0005.weights.h5, ckpt-5.index, network-snapshot-000200.pkl
    r"""
    (?= .* (?: model | weights | ckpt | checkpoint | snapshot | epoch | step | iter ) )
    (?P<stem> .*? ) (?: \.weights | \.ckpt )?
    \. (?: h5 | hdf5 | keras | index | pkl | msgpack | pdparams | t7 | tar | zip )
    """,
    _FLAGS,
)
_FOLDER_NAME = re.compile(  # 500, checkpoint-500, global_step500
    r"(?: .* (?: checkpoint | ckpt | step | iter | epoch ) s? [-_=]? )? [0-9]+", _FLAGS
)
_INCOMPLETE = re.compile(  # one file of a checkpoint, or a checkpoint that is still being written
    r"-[0-9]{5}-of-[0-9]{5,6} \b | \A (?: rng_state | random_states )_[0-9] | \A tmp-checkpoint-", _FLAGS
)
_LABELLED_STEP = re.compile(  # epoch=3-step=500, iter_500_loss0.25
    r"""
    (?<![a-z]) (?: step | iter | iteration ) s? [-_=]?      # the label, as a word of its own
    (?P<step> [0-9]+ )
    (?= \Z | [-_] [a-z_]+ [-_=]? [0-9] )                    # then the end, or another labelled number
    """,
    _FLAGS,
)
_FINAL_NUMBER = re.compile(r"(?<![0-9]) (?<![0-9]\.) (?P<step> [0-9]+ ) \Z", _FLAGS)  # model_500, but not loss0.25
_WORD = r"(?! epoch | step | iter ) [a-z]+"
_NEVER_A_STEP = re.compile(  # at the end of a name
    rf"""
    (?: [-_.] | \A ) (?! (?: [eb][0-9]+ )+ \Z ) (?:                                     # but for e10b500
        20[1-3][0-9] -? (?: 0[1-9] | 1[0-2] ) -? (?: 0[1-9] | [12][0-9] | 3[01] )       # 20240131, 2024-01-31
            (?: [-_T ]? [0-9]{{2}} (?: [-:.]? [0-9]{{2}} ){{1,2}} | - [0-9a-f]{{8}} )?  # and a time, or a hash
      | 1[5-9][0-9]{{6}} (?! 00 ) [0-9]{{2}}                                            # 1706745599, a Unix time
      | (?= [a-f]* [0-9]+ [a-f] ) [0-9a-f]{{6,}}                                        # a hash: 047c8118
      | (?<= final_ ) [0-9a-f]{{6}}                                                     # Detectron2's: final_f10217
      | (?= [0-9]* [a-f] ) [0-9a-f]{{8,}}                                               # or one like f3707213
      | (?: {_WORD} [-_/] )* (?: {_WORD} (?: [0-9]* = )? )?                             # val_top1=0.78, loss0.25, 0.35
            -? [0-9]+ \. [0-9]+ (?: e-?[0-9]+ )?
    ) \Z
    """,
    _FLAGS,
)
_SCORE = re.compile(  # _val_loss=25, -acc91, and Lightning's -v1
    r"(?: [-_] (?: (?: val | train ) [-_] )? (?: loss | acc | fid ) [-_=]? [0-9.]+ | -v [0-9]+ ) \Z", _FLAGS
)
_QUALIFIER = re.compile(  # after the step: model_500_rank1, model_500_psnr=31
    rf"""
    (?<= [0-9] )
    (?: [-_.] (?: rank | seed | fold | fp | bf | v | x ) [-_]? [0-9]+ | (?: [-_] {_WORD} )+ = -?[0-9]+ )+ \Z
    """,
    _FLAGS,
)
_OTHER_NUMBER = re.compile(  # one that changes within a series: psnr=31.5, epoch_3
    r"(?P<label> = | (?<![a-z]) (?: epoch | ep | loss | acc | val | fid ) [-_]? ) -? [0-9] [0-9.]*", _FLAGS
)
_LOOSE_NUMBER = re.compile(
    r"(?: \A | [-_=.] | epoch | step | iter ) [0-9]+ [km]? (?: [-_.] | \Z )", _FLAGS
)  # 100_net_G
_BATCH_OF_AN_EPOCH = re.compile(r"recovery - [0-9]+ - [0-9]+", _FLAGS)  # timm's


class Certainty(enum.IntEnum):
    """How surely a name is one of a run's checkpoints. In a folder, only the surest names are looked at."""

    UNCLEAR = enum.auto()  # it is numbered, but the step cannot be told
    SCORED = enum.auto()  # best_model_10_accuracy=0.78, which often stands beside the regular series
    PLAIN = enum.auto()


class ParsedName(NamedTuple):
    """What a name says."""

    series: str  # the name without its numbers, such as "model_{step}"; all of a folder's checkpoints must share it
    step: int
    certainty: Certainty = Certainty.PLAIN


_UNCLEAR = ParsedName("", -1, Certainty.UNCLEAR)


def parse(name: str, is_folder: bool, pattern: str | None) -> ParsedName | None:
    """Read the series and the step from a name. None if it is not that of a numbered checkpoint."""
    if name.startswith(".") and not (pattern or "").startswith("."):
        return None
    if pattern and name.endswith(_UNFINISHED) and not pattern.endswith(_UNFINISHED):
        return None
    if pattern and "{step}" in pattern:
        match = _template(pattern).fullmatch(name)
        return ParsedName(pattern, int(match["step"])) if match else None
    if _INCOMPLETE.search(name):
        return None
    if pattern:
        if not fnmatch.fnmatchcase(name, pattern):
            return None
        return _find_step(name if is_folder else _without_extension(name))
    if is_folder:
        parsed = _find_step(name) if _FOLDER_NAME.fullmatch(name) else None
        return None if parsed is _UNCLEAR else parsed  # such as a day's logs
    if extension := _EXTENSION.search(name):
        return _find_step(name[: extension.start()])
    if (foreign := _OTHER_FRAMEWORK.fullmatch(name)) and _LOOSE_NUMBER.search(foreign["stem"]):
        return _UNCLEAR
    return None


def _find_step(stem: str) -> ParsedName | None:
    """A number that is labelled as the step, or else the last one that is no score, date or hash."""
    if match := _LABELLED_STEP.search(stem):
        return _parsed_name(match, _without_tail(stem, keep=match.end()))
    bare = _without_tail(stem, keep=0)
    qualifier = _QUALIFIER.search(bare)
    match = _FINAL_NUMBER.search(bare[: qualifier.start()] if qualifier else bare)
    if match is None or _BATCH_OF_AN_EPOCH.fullmatch(stem):
        return _UNCLEAR if _LOOSE_NUMBER.search(stem) else None
    while score := _SCORE.search(stem):
        stem = stem[: score.start()]
    certainty = Certainty.PLAIN if _FINAL_NUMBER.search(stem) else Certainty.SCORED
    return _parsed_name(match, bare)._replace(certainty=certainty)


def _without_tail(stem: str, keep: int) -> str:
    """Strip scores, dates and hashes from the end of a name. The first ``keep`` letters stay."""
    while tail := _SCORE.search(stem, keep) or _NEVER_A_STEP.search(stem, keep):
        stem = stem[: tail.start()]
    return stem


def _parsed_name(match: re.Match[str], stem: str) -> ParsedName:
    series = stem[: match.start("step")] + "{step}" + stem[match.end("step") :]
    return ParsedName(_OTHER_NUMBER.sub(r"\g<label>*", series), int(match["step"]))


def _without_extension(name: str) -> str:
    if usual := _EXTENSION.search(name):
        return name[: usual.start()]
    if foreign := _OTHER_FRAMEWORK.fullmatch(name):
        return foreign["stem"]
    if _FINAL_NUMBER.search(name):  # model.ckpt-500
        return name
    return os.path.splitext(name)[0]


@functools.lru_cache(maxsize=8)
def _template(pattern: str) -> re.Pattern[str]:
    """A glob with ``{step}`` in it, as a regular expression."""
    before, _, after = pattern.partition("{step}")
    before = fnmatch.translate(before)[:-2]  # without its anchor at the end
    after = fnmatch.translate(after)
    return re.compile(rf"{before}(?<![0-9])(?P<step>[0-9]+)(?![0-9]){after}")
