"""Picks the handler for a value."""

from __future__ import annotations

from .arrays import ArrayHandler, TensorHandler
from .base import Handler
from .constants import ConstantHandler, EnumHandler, FrozenHandler, TupleHandler
from .containers import DictHandler, ListHandler, SetHandler
from .generators import GeneratorHandler
from .loaders import LoaderHandler
from .modules import ModuleHandler
from .objects import ObjectHandler
from .optimizers import OptimizerHandler
from .resources import OpaqueHandler, ResourceHandler
from .stateful import StatefulHandler

# The first that matches a value is its handler.
HANDLERS: list[Handler] = [
    TensorHandler(),
    ArrayHandler(),
    ModuleHandler(),
    OptimizerHandler(),
    LoaderHandler(),
    StatefulHandler(),  # schedulers too; what is special about them is in settings.py
    GeneratorHandler(),
    EnumHandler(),
    ConstantHandler(),
    TupleHandler(),
    ListHandler(),
    DictHandler(),
    SetHandler(),
    ResourceHandler(),
    FrozenHandler(),
    ObjectHandler(),
    OpaqueHandler(),
]


class Table:
    """Remembers each type's handler for the length of one walk."""

    def __init__(self) -> None:
        self._by_type: dict[type, Handler] = {}

    def for_value(self, value: object) -> Handler:
        """The handler for a live or a stored value."""
        if type(value) not in self._by_type:
            self._by_type[type(value)] = next(handler for handler in HANDLERS if handler.matches(value))
        return self._by_type[type(value)]

    def for_kind(self, kind: str) -> Handler:
        """The handler that a record names."""
        for handler in HANDLERS:
            if handler.kind == kind:
                return handler
        raise ValueError(f"it holds a value of the kind {kind!r}, which this dt-ckpt does not know. Upgrade.")
