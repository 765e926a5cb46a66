"""Reads and sets what a module's layers hold. ``Module.__setattr__`` would register, or refuse, some of the values."""

from __future__ import annotations

from typing import Literal

from torch import Tensor, nn

from ...._torch_files.torch_internals import own_children
from ...._torch_files.weights import wrapped_module
from ... import torch_internals
from ...torch_internals import own_buffers, own_parameters, unsaved_buffer_names
from ..saved import ABSENT
from .listings import Listing

Layers = dict[str, nn.Module]  # by the prefix of their keys, such as "" and "blocks.0."

# Libraries set these to remember that they have patched the model in this process.
_PROCESS_FLAGS = ("_is_accelerate_prepared", "_output_capturing_hooks_installed")


def layers_of(module: nn.Module, prefix: str = "") -> Layers:
    """A module and all that are inside it, without the wrappers."""
    while (inner := wrapped_module(module)) is not None:
        module = inner
    layers = {prefix: module}
    for name, child in own_children(module).items():
        if child is not None:
            layers.update(layers_of(child, f"{prefix}{name}."))
    return layers


def tensors_of(layers: Layers) -> dict[str, Tensor]:
    """The parameters and the persistent buffers, by their keys in a checkpoint. A tied one is there under each."""
    tensors = {}
    for prefix, layer in layers.items():
        for name, parameter in own_parameters(layer).items():
            if parameter is not None:
                tensors[prefix + name] = parameter
        for name, buffer in own_buffers(layer).items():
            if buffer is not None and name not in unsaved_buffer_names(layer):
                tensors[prefix + name] = buffer
    return tensors


def attributes_of_layers(layers: Layers) -> Listing:
    """The attributes and the non-persistent buffers, by keys like those of the tensors."""
    attributes, buffers = Listing(), Listing()
    for prefix, layer in layers.items():
        for name, value in torch_internals.own_attributes(layer).items():
            if name not in _PROCESS_FLAGS:
                attributes[prefix + name] = value
        for name in unsaved_buffer_names(layer):
            if name in own_buffers(layer):
                buffers[prefix + name] = own_buffers(layer)[name]
    attributes.update(buffers)
    attributes.data = frozenset(buffers)
    return attributes


def split(key: str) -> tuple[str, str]:
    """The prefix of a key's layer, and the name within that layer."""
    end = key.rfind(".") + 1
    return key[:end], key[end:]


def assign(layer: nn.Module, name: str, value: object, role: Literal["weight", "unsaved buffer", "attribute"]) -> None:
    """Set one value, or delete it if it is ABSENT."""
    table = vars(layer) if role == "attribute" else own_buffers(layer)
    if role == "weight" and name in own_parameters(layer):
        table = own_parameters(layer)
    vars(layer).pop(name, None)
    if value is ABSENT:
        table.pop(name, None)
    else:
        table[name] = value
    if role == "unsaved buffer":
        unsaved_buffer_names(layer).add(name)
