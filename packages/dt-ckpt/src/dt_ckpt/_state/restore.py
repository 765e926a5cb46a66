"""Plans how to give each live object its saved content. Planning checks all that it can, and changes nothing."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._common.errors import truncated_list
from .._files.trees import DICTS, NAMESPACES, SCALARS, Where, children, dotted, holds_only, values_of, with_children
from .._files.weights import plan_load, tensor_misfit
from . import generators, in_place, optimizers, records, settings
from .context import Context, signature
from .layout import MAPPING, OBJECT, is_entry, name_of
from .sharing import Position
from .walk import is_mutable, is_stateful, module_tensors

_NOTHING: Any = object()  # at a place that the live state lacks, or that is to go


class Restore:
    """Collects the ``actions`` that restore the state, to be run in order."""

    def __init__(self, context: Context, not_loaded: set[Where], reads: Mapping[Where, Callable[[], None]]) -> None:
        self.actions: list[Callable[[], object]] = []
        self._context = context
        self._kinds = context.saved.kinds
        self._not_loaded = not_loaded
        self._reads = reads  # that fill the tensors which a module is about to be given
        self._shared: dict[Position, object] = {}  # what stands at the places that were saved with this position
        self._filled: set[tuple[Hashable, Position]] = set()  # and for which sections that has been planned

    def add_section(self, section: str, live: Mapping[str, object], stored: Mapping[str, object]) -> None:
        """Plan for the entries of ``state`` or ``per_rank``."""
        context = self._context
        missing = []
        for name, value in list(live.items()):
            where = (section, name)
            if name in stored:
                result = self._restore(value, stored[name], where)
            elif where in context.saved.initial:  # the run has deleted it
                result = _NOTHING
            else:
                result = value
                if not context.may_be_missing(where):
                    missing.append(name)
            if result is not value:
                self._replace_entry(live, where, result)
        if missing:
            present = truncated_list([repr(name) for name in stored]) or "none"
            raise ValueError(
                f"it has no entry {truncated_list([repr(name) for name in missing])}, only {present}. If this is "
                "a new run, use a new folder. To go on with this run and a fresh entry, pass "
                f"resume(allow_missing={missing})."
            )
        for name in stored:
            if name not in live:
                context.warn_unused((section, name))

    def _replace_entry(self, entries: Mapping[str, object], where: Where, value: object) -> None:
        name = str(where[1])
        if not isinstance(entries, MutableMapping) or self._context.program_changed(where):
            raise ValueError(
                f"{name!r} is a {type(entries[name]).__name__} here, which cannot take the saved "
                f"{type(value).__name__} in place. Build it as the checkpoint's run did."
            )
        if value is _NOTHING:
            self.actions.append(functools.partial(entries.pop, name))
        else:
            self.actions.append(functools.partial(entries.__setitem__, name, value))

    def _restore(self, live: Any, stored: Any, where: Where) -> Any:
        """What is to stand at the place: ``live`` itself wherever actions can give it the saved content."""
        context = self._context
        if where in context.new_objects and not context.has_objects_for(where) and not self._is_parent(live, stored):
            return self._keep_or_refuse(live, where)
        if type(stored) in SCALARS and where not in self._kinds and not is_entry(where):
            return stored
        position = context.saved_positions.get(where)
        if where in context.parting.own_object:
            live = self._separate(live, where)
        elif where in context.fresh.objects:
            result = self._restore_by_kind(live, stored, where)
            if result is live or position is None:
                return result
        if position is None:
            return self._restore_by_kind(live, stored, where)
        return self._restore_shared(live, stored, where, position)

    def _restore_shared(self, live: Any, stored: Any, where: Where, position: Position) -> Any:
        """For a place that was saved as one with others, and has no object of its own that fits. They stay one."""
        if (where[0], position) not in self._filled:  # per_rank comes second, so this rank's own content wins
            self._filled.add((where[0], position))
            home = self._context.homes.get(position)
            if position in self._shared:
                live = self._shared[position]
                if home is not None and home[0] == where[0]:  # its children's fresh objects are known only there
                    where = home
            elif home is not None:
                live, where = self._context.fresh.objects[home], home
                if home in self._context.fresh.owners and not isinstance(stored, nn.Parameter):
                    live = live.detach()  # a module's tensor
            self._shared[position] = self._restore_by_kind(live, stored, where)
        return self._shared[position]

    @staticmethod
    def _is_parent(live: object, stored: object) -> bool:
        """Whether the walk goes on below this place, and so will reach the new objects there."""
        return values_of(stored) is not None and not is_stateful(live) and generators.kind_of(live) is None

    def _keep_or_refuse(self, live: object, where: Where) -> object:
        """For an object that this program has added. To drop it would leave it running and never saved."""
        if not self._context.may_be_missing(where):
            name = name_of(where)
            raise ValueError(
                f"it has no state for {name!r}. To go on with a fresh one, pass resume(allow_missing=[{name!r}])."
            )
        return live

    def _separate(self, live: object, where: Where) -> object:
        """A stand-in for an object that another place keeps."""
        if settings.has_settings(live):
            other = name_of(self._context.parting.left[where])
            raise ValueError(f"{name_of(where)!r} and {other!r} are one object here but were two. Build both.")
        if is_stateful(live):
            return copy.deepcopy(live)
        if isinstance(live, Tensor | np.ndarray) or generators.kind_of(live):
            return _NOTHING
        return copy.copy(live)  # what it holds has places of its own, and parts in its turn

    def _restore_by_kind(self, live: Any, stored: Any, where: Where) -> Any:
        kind = self._kinds.get(where, "")
        # An entry may be an object in one program and a dict in the next.
        if is_stateful(live) and (kind == OBJECT or is_entry(where)):
            self._load_object(live, stored, where)
            return live
        if kind == OBJECT and not (is_entry(where) and isinstance(live, MutableMapping)):
            return self._without_object(where)
        if generators.is_kind(kind):
            return self._restore_generator(live, stored, where, kind)
        if isinstance(stored, Tensor):
            return self._restore_tensor(live, stored, where)
        if isinstance(stored, np.ndarray):
            return self._restore_array(live, stored, where)
        if values_of(stored) is not None:
            return self._restore_container(live, stored, where, kind)
        # A set, or a class that the user has allowed torch to load. An earlier place may have taken the stored one.
        if type(live) is type(stored) and is_mutable(live) and live is not stored:
            self.actions.append(functools.partial(in_place.copy_content, live, stored))
            return live
        return stored

    def _without_object(self, where: Where) -> object:
        if self._context.program_dropped(where):
            self._context.warn_unused(where)
            return _NOTHING
        raise ValueError(
            f"{name_of(where)!r} was saved from an object with state_dict(), and there is none at that place to "
            "load it into. Put one there before resume(); dt_ckpt.latest(folder) tells the checkpoint's step."
        )

    def _restore_generator(self, live: Any, stored: object, where: Where, kind: str) -> object:
        if generators.kind_of(live) == kind:
            self.actions.append(functools.partial(generators.set_state, live, stored))
            return live
        if generators.kind_of(live) and self._context.program_changed(where):
            raise ValueError(
                f"{name_of(where)!r} is a {generators.kind_of(live)} here but was a {kind}, whose state does not "
                "fit it. Build the same kind, or give it a new name and pass that as allow_missing."
            )
        return generators.rebuild(kind, stored)

    def _restore_tensor(self, live: object, stored: Tensor, where: Where) -> Tensor:
        context = self._context
        if not isinstance(live, Tensor):
            return context.on_its_device(stored, where)
        problem = tensor_misfit(live, stored)
        if problem is None and live.dtype != stored.dtype:
            problem = f"is {stored.dtype} in the checkpoint but {live.dtype} here"
        if context.program_changed(where):
            if problem is not None:
                raise _misfit(where, problem)
        elif problem is not None or context.device_for(where, live).type != live.device.type:
            stored = context.on_its_device(stored, where)
            if not in_place.can_swap_memory(live, stored):
                return stored
            self.actions.append(functools.partial(setattr, live, "data", stored.detach()))
            return live
        if live.layout != stored.layout or live.is_quantized or nn.parameter.is_lazy(live):
            return context.on_its_device(stored, where)
        self.actions.append(functools.partial(in_place.fill_tensor, live, stored))
        return live

    def _restore_array(self, live: object, stored: np.ndarray, where: Where) -> np.ndarray:
        if not isinstance(live, np.ndarray):
            return stored
        if live.shape == stored.shape and live.dtype == stored.dtype:
            if live.flags.writeable:
                self.actions.append(functools.partial(np.copyto, live, stored))
                return live
        elif self._context.has_layout and self._context.program_changed(where):
            raise _misfit(where, f"is {signature(stored)} in the checkpoint but {signature(live)} here")
        return stored

    def _restore_container(self, live: Any, stored: Any, where: Where, kind: str) -> Any:
        live_items = in_place.items_of(live)
        can_refill = self._can_refill(live, stored, where, kind)
        if kind == MAPPING and not can_refill:
            raise ValueError(
                f"{name_of(where)!r} was a mapping of a kind that dt cannot build. Put an empty one at that place "
                "before resume()."
            )
        if holds_only(stored) and not self._context.needs_a_look_inside(where):
            content = stored
        else:
            content = self._restore_children(live, dict(children(live_items) or ()), stored, where)
        if can_refill:
            self._warn_of_overflow(live, content, where)
            self.actions.append(functools.partial(in_place.refill, live, content))
            return live
        if records.is_kind(kind):
            record_class = self._record_class(kind, where)
            if type(live) is record_class and dataclasses.is_dataclass(live):  # a new field keeps its fresh value
                content = records.declared_fields_of(live) | content
            content = records.build(record_class, content)
        is_same_frozen_type = type(live) is type(content) and not is_mutable(live)
        if is_same_frozen_type and in_place.same_objects(live_items, in_place.items_of(content)):
            return live  # a tuple or a frozen record of things that are restored in place
        return content

    def _restore_children(self, live: Any, live_items: dict[Hashable, object], stored: Any, where: Where) -> Any:
        """A container like ``stored``, with what is to stand at each place."""
        context = self._context
        is_sequence = type(stored) not in (*DICTS, *NAMESPACES)
        # Older checkpoints cannot tell an item that has changed its shape from a wrong one, so theirs are replaced.
        if (
            is_sequence
            and not context.has_layout
            and (type(stored) is collections.deque or len(stored) != len(live_items))
        ):
            live_items = {}
        items = {}
        for key, value in children(stored) or ():
            live_value = live_items.get(key, _NOTHING)
            if live_value is _NOTHING and (*where, key) in self._kinds and getattr(live, "default_factory", None):
                live_value = live.default_factory()
            items[key] = self._restore(live_value, value, (*where, key))
        for key, live_value in live_items.items():
            if key not in items and ((*where, key) in context.new_objects or context.may_be_missing((*where, key))):
                items[key] = self._keep_or_refuse(live_value, (*where, key))
        content = with_children(stored, [(key, value) for key, value in items.items() if value is not _NOTHING])
        for key, value in items.items():
            if value is _NOTHING and not is_sequence:
                del in_place.items_of(content)[key]
        return content

    def _can_refill(self, live: Any, stored: Any, where: Where, kind: str) -> bool:
        """Whether ``live`` can take the content. If the run has put another type there, that type comes back."""
        if not is_mutable(live) or is_stateful(live):
            return False
        if type(stored) in (*DICTS, *NAMESPACES):
            can_hold_it = isinstance(live, (MutableMapping, *NAMESPACES)) or records.is_record(live)
        else:
            can_hold_it = type(live) in (list, collections.deque) and type(stored) is not tuple
        if not can_hold_it:
            return False
        if is_entry(where) or self._context.program_changed(where):
            return True
        if records.is_kind(kind):
            return type(live).__name__ == records.class_name(kind)
        return kind == MAPPING or signature(live) == signature(stored)

    def _warn_of_overflow(self, live: object, content: Any, where: Where) -> None:
        if isinstance(live, collections.deque) and live.maxlen is not None and len(content) > live.maxlen:
            self._context.warn(
                where,
                f"{name_of(where)!r} held {len(content)} items and has room for {live.maxlen} here, "
                "so the oldest are dropped.",
            )

    def _record_class(self, kind: str, where: Where) -> type:
        found = records.find_class(kind, self._context.fresh.record_classes)
        if found is None:
            _, module, name = kind.split(":")
            raise ValueError(
                f"{name_of(where)!r} is a {name}, and module {module} has no such class. Define it at the top "
                "level of that module, under that name, and import the module before resume()."
            )
        return found

    def _load_object(self, live: Any, stored: Any, where: Where) -> None:
        if where in self._not_loaded:
            return
        try:
            if isinstance(live, nn.Module):
                self._load_module(live, stored, where)
            elif isinstance(live, torch.optim.Optimizer) and optimizers.has_usual_form(stored):
                optimizers.check_fit(live, stored)
                state = self._decode(stored, where, stays_on_cpu=lambda place: place[len(where)] == "state")
                saved_as = optimizers.SavedAs(
                    self._context.saved.dtypes.get(where), lambda keys: self._context.was_on_cpu((*where, *keys))
                )
                self.actions.append(functools.partial(optimizers.load, live, state, saved_as))
            else:
                state = self._decode(stored, where, stays_on_cpu=lambda place: False)
                self.actions.append(functools.partial(live.load_state_dict, state))
        except ValueError as error:
            raise ValueError(f"{name_of(where)!r}: {error}") from None

    def _load_module(self, module: nn.Module, stored: Any, where: Where) -> None:
        context = self._context
        tensors = module_tensors(module)
        # Parameters and buffers are copied into, so moving them first would only take a second copy's memory.
        state = self._decode(stored, where, stays_on_cpu=lambda place: place[len(where)] in tensors)
        load = plan_load(module, state, allow_missing=context.names_within(where))
        for key, tensor in tensors.items():
            saved = state.get(key)
            comparable = type(saved) is Tensor and in_place.can_swap_memory(tensor, tensor)
            if comparable and saved.dtype != tensor.dtype and context.is_as_first_built((*where, key)):
                # The run has converted it, so the restore does too.
                self.actions.append(functools.partial(in_place.change_dtype, tensor, saved.dtype))
        if where in self._reads:
            self.actions.append(self._reads[where])
        self.actions.append(load)
        context.compare_modes(module, where)

    def _decode(self, stored: Any, where: Where, stays_on_cpu: Callable[[Where], bool]) -> Any:
        """A state dict as its object gave it: with its records and generators, and its tensors on their devices."""
        kind = self._kinds.get(where, "")
        if generators.is_kind(kind):
            return self._restore_generator(_NOTHING, stored, where, kind)
        if isinstance(stored, Tensor):
            return stored if kind != OBJECT and stays_on_cpu(where) else self._context.on_its_device(stored, where)
        if values_of(stored) is None:
            return stored
        if not holds_only(stored) or self._context.needs_a_look_inside(where):
            items = [(key, self._decode(value, (*where, key), stays_on_cpu)) for key, value in children(stored) or ()]
            stored = with_children(stored, items)
        if records.is_kind(kind):
            return records.build(self._record_class(kind, where), stored)
        return stored


def _misfit(where: Where, problem: str) -> ValueError:
    inner = f"{dotted(where[2:])} " if where[2:] else "it "
    return ValueError(
        f"{where[1]!r}: {inner}{problem}. Build it as the checkpoint's run did, or start it as None in a dict to get "
        "whatever was saved."
    )
