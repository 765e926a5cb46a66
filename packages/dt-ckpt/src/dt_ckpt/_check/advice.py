"""What to do about a suspect, in the terms of the way in which the script saves."""

from __future__ import annotations

from typing import Literal

from .records import Framework

Cause = Literal[
    "not saved",  # an object or a generator
    "container",  # a list, a dict or a tensor that is not saved
    "plain value",
    "global RNG",
    "gradient",
    "batch",
    "temporary",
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
    "temporary": "each step sets it, so something that it is computed from differs",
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
