"""What to do about a suspect, in the terms of the way in which the script saves."""

from __future__ import annotations

from typing import Literal

from . import first_difference
from .records import Framework, Script

Cause = Literal[
    "not saved",  # an object or a generator
    "container",  # a list, a dict or a tensor that is not saved
    "plain value",
    "global RNG",
    "gradient",
    "batch",
    "constant",
    "no seed",
    "differs later",
    # Those that only a Checkpointer can show, since it tells what is in its state.
    "changed outside",
    "reassigned",
]

_FOR_ALL: dict[Cause, str] = {
    "global RNG": "save it on each rank, and restore it last, just before the loop",
    "gradient": "save only after optimizer.step(), or save the gradients too",
    "batch": "the data does not continue where it was: save the loader's position and random state",
    "constant": "it depends on what the resume has done: set it before that, or save it",
    "no seed": "it differs at each start of the script: seed what it is drawn from",
    "changed outside": "it is in state, but it changes after save() or resume(), or its state_dict() omits it",
    "differs later": "it was restored, but the resumed run then gives it another value",
    "reassigned": '"{owner}" is in state, but the name now points to another object: keep it in a dict in state',
}
_WITH_DT: dict[Cause, str] = {
    "not saved": 'add "{owner}" to state',
    "container": 'add "{owner}" to state, and change it in place',
    "plain value": "keep it in a dict in state",
    "global RNG": "call resume() last, just before the loop, and save() last in the step",
    "batch": "the data does not continue where it was: put a ResumableLoader or a step_loader in state",
}
_HOW_TO_SAVE: dict[Framework, str] = {
    "torch": 'save "{owner}" in the checkpoint, and load it when you resume',
    "accelerate": 'give "{owner}" to accelerator.register_for_checkpointing, in an object with state_dict()',
    "lightning": 'return "{owner}" from a callback\'s state_dict(), or add it in on_save_checkpoint',
    "transformers": 'save "{owner}" in a callback\'s on_save, and load it in on_train_begin',
}


def advice_for(cause: Cause, owner: str, framework: Framework) -> str:
    """``owner`` is the name of what would have to be saved."""
    text = (_FOR_ALL | _WITH_DT)[cause] if framework == "dt" else _FOR_ALL.get(cause, _HOW_TO_SAVE[framework])
    return text.replace("{owner}", owner)


_FOR_AN_OPERATION: dict[first_difference.Cause, str] = {
    "weights": "Save it, and load it when you resume. Nothing may change it after that.",
    "rounding": "Save it in the type that it is trained in.",
    "moment": "Save the optimizer's state after its step, and load it when you resume.",
    "rng": "Save that state on each rank, and restore it last, just before the loop.",
    "draw": "Both runs must make the same draws after the save. Skip that line on a resume, or save before it.",
    "mode": "Call train() or eval() at the start of each step, or after each evaluation.",
    "batch": "Save the loader's position and random state, or the batch if the loop fetches it a step ahead.",
}
_FOR_AN_OPERATION_WITH_DT: dict[first_difference.Cause, str] = {
    "weights": "Put its module in state, and change nothing in it after resume().",
    "moment": "Put the optimizer in state, and save after its step.",
    "rng": "Put your own generators in state. Call resume() just before the loop, and save() last in the step.",
    "draw": "Call resume() last, just before the loop, and save() last in the step.",
    "batch": (
        "Put a ResumableLoader or a step_loader in state, or the batch if the loop fetches it a step ahead. If the "
        "loop counts an epoch's batches, use enumerate(loader, loader.position)."
    ),
}


def advice_on(cause: first_difference.Cause, script: Script) -> str | None:
    """For the first operation that differs. None where only a lost variable can tell what to do."""
    if cause == "batch" and script.has_persistent_workers:
        return (
            "The loader's persistent workers keep RNG states that no checkpoint holds: pass persistent_workers=False."
        )
    return (_FOR_AN_OPERATION | (_FOR_AN_OPERATION_WITH_DT if script.framework == "dt" else {})).get(cause)
