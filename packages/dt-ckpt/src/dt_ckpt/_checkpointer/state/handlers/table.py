"""Picks the handler for a value."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from ..nodes import Handler
from ..saved import FUNCTION, RESOURCE, STATEFUL
from .arrays import ArrayHandler, TensorHandler
from .containers import PAIRS_HANDLER, DictHandler, ListHandler, SetHandler
from .files import FileHandler
from .functions import FUNCTIONS
from .generators import GeneratorHandler
from .immutables import EnumHandler, FrozenHandler, TupleHandler
from .listings import LISTINGS
from .modules import ModuleHandler
from .objects import ObjectHandler
from .opaque import OPAQUE_VALUES
from .optimizers import OptimizerHandler
from .resources import RESOURCES
from .stateful import StatefulHandler

# The first that matches a value is its handler.
HANDLERS: list[Handler] = [
    LISTINGS,
    TensorHandler(),
    ArrayHandler(),
    ModuleHandler(),
    OptimizerHandler(),
    FUNCTIONS,
    StatefulHandler(),  # schedulers too; what is special about them is in settings.py
    GeneratorHandler(),
    EnumHandler(),
    TupleHandler(),
    ListHandler(),
    DictHandler(),
    PAIRS_HANDLER,
    SetHandler(),
    FileHandler(),
    RESOURCES,
    FrozenHandler(),
    ObjectHandler(),
    OPAQUE_VALUES,
]


class Table:
    """Remembers each type's handler for the length of one walk."""

    def __init__(self) -> None:
        self._by_type: dict[type, Handler] = {}

    def for_value(self, value: object, *, is_listed: bool = False, is_entry: bool = False) -> Handler:
        """The handler for a live or a stored value."""
        if type(value) not in self._by_type:
            self._by_type[type(value)] = next(handler for handler in HANDLERS if handler.matches(value))
        handler = self._by_type[type(value)].refined(value)
        # In the user's own containers these would look as if they were saved. So they are stored, or refused.
        if is_listed and handler.kind in (RESOURCE, FUNCTION):
            is_refused = handler.kind == RESOURCE or is_entry or isinstance(value, DataLoader)
            return OPAQUE_VALUES if is_refused else handler
        return handler

    def for_stateful(self, value: object) -> Handler:
        """The handler for an object that is to load a state dict."""
        handler = self.for_value(value)
        return handler if handler.kind == STATEFUL else StatefulHandler()

    def for_kind(self, kind: Any) -> Handler:
        """The handler that a record names."""
        for handler in HANDLERS:
            if handler.kind == kind:
                return handler
        raise ValueError(f"it holds a value of the kind {kind!r}, which this dt-ckpt does not know. Upgrade.")
