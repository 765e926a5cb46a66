"""What only the program can make: functions, classes and a ``DataLoader``. The generators that they hold are stored."""

from __future__ import annotations

import copy
import functools
import gc
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ...._torch_files.trees import SCALARS, children, values_of
from ...references import LONGEST_CONTAINER, Part, is_generator, with_their_parts
from ...rng_states import GLOBAL_GENERATORS
from ..constants import digest_of_constants, is_constant
from ..digests import digest
from ..nodes import Built, Handler, Match, Node, Role, Write
from ..saved import ABSENT, ATTRIBUTES, FUNCTION, Record, name_of
from .generators import get_state, set_state
from .objects import attributes_of
from .resources import RESOURCES

_FUNCTIONS = (
    *(type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, np.ufunc),
    *(types.MethodWrapperType, types.MethodDescriptorType, types.WrapperDescriptorType),
    types.ClassMethodDescriptorType,
)
_UNRECOGNISABLE = "a new "  # begins the stored name of a value that a resume cannot tell from the built one
_MOST_PARTS = 1000  # that are looked at for one function, the nearest first


def _is_function(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, _FUNCTIONS) or kind.__name__ == "cython_function_or_method"  # as NumPy's methods are


def _bound_to(function: Any) -> dict[Any, object]:
    """The values that a function carries with it."""
    if isinstance(function, functools.partial):
        return {"func": function.func, **dict(enumerate(function.args)), **function.keywords}
    if isinstance(function, types.FunctionType):
        cells = zip(function.__code__.co_freevars, map(gc.get_referents, function.__closure__ or ()), strict=True)
        defaults = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
        return defaults | {name: contents[0] for name, contents in cells if contents}
    return {} if isinstance(function, type) else {"self": getattr(function, "__self__", None)}


def parts_of(root: object, *, into_resources: bool = False) -> dict[str, object]:
    """The nearest objects that another one refers to, by dotted name."""

    def held_by(part: object) -> Mapping[Any, object]:
        if _is_function(part):
            return _bound_to(part)
        is_closed = issubclass(type(part), torch.nn.Module) or (RESOURCES.matches(part) and not into_resources)
        if is_closed or len(values_of(part) or ()) > LONGEST_CONTAINER:
            return {}
        return dict(children(part) or attributes_of(part))

    parts = with_their_parts(
        {"": Part(root, {}, "")}, [held_by], leave_out=GLOBAL_GENERATORS.values(), most=_MOST_PARTS
    )
    return {path.removeprefix("."): part.value for path, part in parts.items()}


def _generators_in(root: object) -> dict[str, Any]:
    return {name: part for name, part in parts_of(root).items() if is_generator(part)}


def describe_function(value: Any) -> str:
    """Its name, and the numbers and words that it is bound to. Pass it through ``without_values`` to store it."""
    if isinstance(value, functools.partial):
        name = f"partial of {describe_function(value.func)}"
    elif isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
        name = f"the lambda on line {value.__code__.co_firstlineno}"
    else:
        name = getattr(value, "__qualname__", type(value).__name__) if _is_function(value) else type(value).__name__
    bound = _bound_to(value) if isinstance(value, functools.partial | types.FunctionType) else {}
    keyword_only = (bound and getattr(value, "__kwdefaults__", None)) or {}  # stored descriptions do not have them
    scalars = [repr(each) for key, each in bound.items() if type(each) in SCALARS and key not in keyword_only]
    return f"{name} with {', '.join(scalars)}" if scalars else name


def _arguments(function: Any) -> str:
    """A digest of the constants that a function is bound to."""
    constants = [each for each in _bound_to(function).items() if is_constant(each)] if _is_function(function) else []
    return digest_of_constants(constants)


def _is_bound_to_another_object(node: Node) -> bool:
    """Whether the run has put one object's method in place of another's, in a holder that the program has built."""
    method, before = node.value, node.replaces and node.replaces.value
    if type(method) is not types.MethodType or type(before) is not types.MethodType:
        return False
    is_in_a_new_holder = node.holder is not None and node.holder.has_identity and node.holder.origin is None
    is_another = method.__func__ is before.__func__ and method.__self__ is not before.__self__
    return is_another and not is_in_a_new_holder and not is_generator(method.__self__)


def without_values(description: str) -> str:
    """A function may be bound to a password."""
    name, is_bound, _ = description.partition(" with ")
    return f"{name} (bound to values with the digest {digest(description)})" if is_bound else name


class _FunctionHandler(Handler):
    """Restoring a loader's generators is enough between epochs. Within one, only a ``ResumableLoader`` is exact."""

    kind = FUNCTION
    has_identity = False
    is_keyed = True

    def matches(self, value: object) -> bool:
        # Accelerate's wrapper passes for the loader inside it, and has a state_dict() that works only if that has one.
        return _is_function(value) or (isinstance(value, DataLoader) and not hasattr(value.__class__, "state_dict"))

    def describe(self, value: object) -> str:
        return "function" if _is_function(value) else type(value).__name__

    def children(self, value: object) -> Mapping[Any, object]:
        return _generators_in(value)

    def parts(self, node: Node) -> Iterable[tuple[Role, Mapping[Any, object]]]:
        return [(Role.DATA if node.role is Role.DATA else Role.ATTRIBUTE, _generators_in(node.value))]

    def reference(self, value: object) -> Any:
        return (lambda: value) if _is_function(value) else super().reference(value)  # a loader may have workers

    def remember(self, node: Node, built: Built) -> None:
        built.content = describe_function(node.value)

    def summary(self, built: Built) -> object:
        return built.description  # a lambda's line changes with any edit above it

    def has_changed(self, node: Node, baseline: Built) -> bool:
        if node.origin is not None:
            return False
        if not _is_function(node.value) or _is_bound_to_another_object(node):
            return True
        return describe_function(node.value) != baseline.content or _arguments(node.value) != _arguments(baseline.value)

    def is_stored_whole(self, node: Node) -> bool:
        return False

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        record["kind"] = FUNCTION
        if not _is_function(node.value):
            record["class_name"] = f"{_UNRECOGNISABLE}{self.describe(node.value)}"
        elif _is_bound_to_another_object(node):
            record["class_name"] = f"{_UNRECOGNISABLE}object's {node.value.__name__}"
        else:
            record["class_name"] = without_values(describe_function(node.value))
            record["description"] = _arguments(node.value)
        return children or None

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        return match.stored or {}

    def new(self, match: Match) -> object:
        if match.baseline is not None and "changes_only" in match.record:
            return match.baseline.value
        present, saved = match.present, match.record["class_name"]
        is_recognisable = not saved.startswith(_UNRECOGNISABLE)
        if _is_function(present) and without_values(describe_function(present)) == saved:
            if "description" not in match.record or match.record["description"] == _arguments(present):
                return present
            saved += " with other arguments"
        # A module makes again what it has added to itself, such as a kernel that it compiles at its first call.
        is_added = is_recognisable and present is ABSENT and ATTRIBUTES in match.path
        is_supplied = not is_recognisable and match.is_edited
        if is_added or is_supplied or match.resume.request.may_be_missing(match.path):
            return present
        allow = f"pass resume(allow_missing=[{match.name!r}])"
        advice = (
            f", or {allow} if the loop sets it again" if is_recognisable else f", unless the loop does, and {allow}"
        )
        raise ValueError(
            f"the run has set {match.name!r} to {saved}, which a checkpoint cannot hold. Set it before resume() "
            f"too{advice}."
        )

    def check(self, match: Match) -> Iterator[Write]:
        if not match.values or match.target is ABSENT:
            return
        held = _generators_in(match.target)
        for key, generator in match.values.items():
            if key not in held:
                path = (*match.path, key)
                problem = f"the run has made the generator {name_of(path)!r}. Make it before resume() too"
                match.resume.request.refuse_unless_missing_is_allowed(path, problem, "to let it start afresh")
            elif held[key] is not generator:
                _copy_state(generator, copy.deepcopy(held[key]))  # which raises if it does not fit
                yield Write(functools.partial(_copy_state, generator, held[key]))


FUNCTIONS = _FunctionHandler()


def _copy_state(source: Any, target: Any) -> None:
    set_state(target, get_state(source))
