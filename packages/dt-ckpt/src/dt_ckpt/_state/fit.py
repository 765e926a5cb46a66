"""Finds where objects are not set up as the checkpoint's were, in ways that loading them would hide."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._common.errors import truncated_list
from .._files.trees import Where, value_at
from . import optimizers, settings, sharing
from .context import Context
from .layout import Layout, name_of
from .walk import Walk

_BEFORE_RESUME = "before resume(); dt_ckpt.latest(folder) tells the checkpoint's step."


def record(walk: Walk, layout: Layout) -> None:
    """Fill the layout's ``frozen``, ``classes`` and ``orders``."""
    first_places: dict[int, Where] = {}
    for where, value in walk.objects.items():
        if isinstance(value, Tensor):
            first_places.setdefault(id(value), where)
        if isinstance(value, nn.Parameter) and where not in walk.owners:
            layout.frozen[where] = not value.requires_grad
    for where, value in walk.stateful().items():
        if settings.has_settings(value):
            layout.classes[where] = _class_name(value)
        if isinstance(value, Optimizer):
            places = [first_places.get(id(parameter), ()) for parameter in optimizers.parameters_of(value)]
            layout.orders[where] = [name_of(place) for place in places]


def _class_name(value: Any) -> str:
    return type(value.optim if optimizers.is_zero(value) else value).__name__


def is_other_optimizer(context: Context, where: Where) -> bool:
    """Whether an optimizer stands where one of another class was saved."""
    return where in context.saved.orders and context.saved.classes[where] != _class_name(context.fresh.objects[where])


def check(context: Context) -> None:
    """Raise for what would give wrong values, and warn of what may have been meant."""
    live = Layout()
    record(context.fresh, live)
    _check_classes(context, live)
    _check_orders(context.saved, live)
    _check_parameters(context, live)
    _check_ties(context)
    differing = [where for where, frozen in live.frozen.items() if context.saved.frozen.get(where, frozen) != frozen]
    if differing:
        names = truncated_list([name_of(where) for where in differing])
        context.warn(
            differing[0],
            f"These were saved with another requires_grad than they have here: {names}. That is not restored. If the "
            f"run made the change, make it again {_BEFORE_RESUME}",
        )


def _check_classes(context: Context, live: Layout) -> None:
    for where, now in live.classes.items():
        was = context.saved.classes.get(where, now)
        if was == now:
            continue
        name = name_of(where)
        if not context.program_changed(where):
            raise ValueError(f"the run has replaced the {now} at {name!r} with a {was}. Do the same {_BEFORE_RESUME}")
        if is_other_optimizer(context, where):  # a scheduler's class is one of its settings
            context.warn(where, f"{name!r} is of class {now} here, and gets the moments and settings of a saved {was}.")


def _check_orders(saved: Layout, live: Layout) -> None:
    for where, now in live.orders.items():
        was = saved.orders.get(where, now)
        if was != now and sorted(was) == sorted(now):
            number = next(number for number in range(len(now)) if now[number] != was[number])
            raise ValueError(
                f"parameter {number} of {name_of(where)!r} was {was[number]} and is {now[number]} here, so it would "
                "get another's moments. Pass the parameters in the same order. If the run has made objects change "
                f"places, do the same {_BEFORE_RESUME}"
            )


def _check_parameters(context: Context, live: Layout) -> None:
    """Warn of an optimizer that was saved over other parameters of the state than it has here."""
    objects = context.fresh.objects
    for where, now in live.orders.items():
        was = context.saved.orders.get(where, now)
        if was == now:
            continue
        by_name = {name_of(place): value for place, value in objects.items() if isinstance(value, nn.Parameter)}
        optimizer: Any = objects[where]
        for old_name, new_name, parameter in zip(was, now, optimizers.parameters_of(optimizer), strict=False):
            if by_name.get(old_name, parameter) is not parameter:
                context.warn(
                    where,
                    f"{name_of(where)!r} was saved over {old_name}, and gives its moments to "
                    f"{new_name or 'another parameter'} here. Build it over the same parameters, or give it a new "
                    "name and pass that as allow_missing.",
                )
                break


def _check_ties(context: Context) -> None:
    """A module keeps its own tensors, so two of them that are one here cannot take two values."""
    if not context.has_layout:
        return
    fresh = context.fresh
    parameters = {
        where: value
        for where, value in fresh.objects.items()
        if where in fresh.owners and isinstance(value, nn.Parameter) and value_at(context.stored, where) is not None
    }
    first_places: dict[tuple[Where, sharing.Position], Where] = {}
    for where, position in sharing.positions(parameters).items():
        first = first_places.setdefault((fresh.owners[where], position), where)
        saved = context.saved_positions.get(where)
        if where != first and (saved is None or saved != context.saved_positions.get(first)):
            raise ValueError(
                f"{name_of(first)} and {name_of(where)} are tied here but were saved apart. Give each its own "
                f"parameter {_BEFORE_RESUME}"
            )
