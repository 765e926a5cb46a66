"""Records a digest of each operation's inputs and outputs, and which operation has written each input.

Views are not recorded, since they compute nothing: an input is traced back by its storage. Nothing is kept but digests.
"""

from __future__ import annotations

import dataclasses
import gc
import itertools
import linecache
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from . import fingerprints
from .loops import callers
from .records import Draw, Named, Operation, Trace, Value
from .tensor_checksum import checksum
from .torch_internals import DispatchMode, innermost_frame_of, module_contents, signature_of
from .user_code import UserCode

_MOST_BYTES = 256 << 20  # that are read of one tensor, which may be a whole dataset
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_"}
_OVERWRITE_SELF = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}  # as all random ones do


@dataclasses.dataclass
class _Memory:
    number: int
    writer: int | None = None
    is_uninitialised: bool = False
    digests: dict[object, str] | None = None  # by view, if only traced operations can change it


class _Generator(NamedTuple):
    name: str
    generator: torch.Generator

    def as_it_is(self) -> Draw:
        return Draw(self.name, fingerprints.of_generator(self.generator).digest)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _digest(tensor: Tensor) -> str:
    if tensor.is_nested:
        return "nested"
    label = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return label
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    if dense.nbytes > _MOST_BYTES:
        dense = fingerprints.first_part(dense[:: dense.nbytes // _MOST_BYTES + 1], _MOST_BYTES)
    try:
        return f"{label} {checksum([dense]):08x}"
    except TypeError:  # it has no memory, as when FSDP has freed it
        return label


class OperationTracer(DispatchMode):
    """It traces from its creation until ``finish``."""

    def __init__(self, user: UserCode) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._user = user
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._operations: list[Operation] = []
        self._memories: Any = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self._before_the_step: Trace | None = None
        self._is_paused = False
        self.__enter__()  # type: ignore[no-untyped-call]

    def _memory(self, tensor: Tensor) -> _Memory:
        key = tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_nested else tensor
        if key not in self._memories:
            self._memories[key] = _Memory(next(self._numbers))
        memory: _Memory = self._memories[key]
        return memory

    def _value(self, argument: str, tensor: Tensor) -> Value:
        memory = self._memory(tensor)
        if memory.is_uninitialised:
            return Value(argument, "uninitialised")
        if memory.digests is None or tensor.layout != torch.strided or tensor.is_nested:
            return Value(argument, _digest(tensor), memory.number, memory.writer)
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if view not in memory.digests:
            memory.digests[view] = _digest(tensor)
        return Value(argument, memory.digests[view], memory.number, memory.writer)

    def _inputs(self, arguments: dict[str, Any], unread: set[str]) -> Iterator[Value]:
        for name, value in arguments.items():
            if not (tensors := list(_tensors(value))):
                if isinstance(value, int | float | complex | str | list | torch.dtype):
                    yield Value(name, repr(value))
            elif name not in unread:
                yield from (self._value(name, tensor) for tensor in tensors)
            else:  # only a part of its storage may be overwritten
                yield from (Value(name, "overwritten", None, self._memory(tensor).writer) for tensor in tensors)

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature = signature_of(operation)
        if operation.is_view or signature.name == "set_" or self._is_paused or os.getpid() != self._pid:
            return operation(*args, **kwargs)
        name, arguments = signature.name, dict(zip(signature.arguments, args, strict=False)) | kwargs
        generator = _generator(arguments) if torch.Tag.nondeterministic_seeded in operation.tags else None
        needs_only_a_shape = name.endswith("_like") or name.startswith("new_")
        overwrites = name in _OVERWRITE_SELF or (generator is not None and "self" in signature.written)
        inputs = list(
            self._inputs(arguments, signature.only_written | ({"self"} if overwrites or needs_only_a_shape else set()))
        )
        before = generator.as_it_is() if generator else None

        result = operation(*args, **kwargs)

        changed = arguments if signature.is_collective else signature.written & arguments.keys()
        written = {id(each): each for each in _tensors([result, *(arguments[key] for key in sorted(changed))])}.values()
        for memory in map(self._memory, written):
            memory.writer, memory.digests = len(self._operations), None if signature.is_collective else {}
            memory.is_uninitialised = name in _UNINITIALISED
        if written:
            self._operations.append(
                Operation(
                    name,
                    *self._place(),
                    inputs,
                    outputs=[] if signature.is_collective else [self._value("", tensor) for tensor in written],
                    rng=before if generator and generator.as_it_is() != before else None,
                    other_rngs=_other_rngs(),
                    is_collective=signature.is_collective,
                    is_in_the_step=self._before_the_step is not None,
                )
            )
        return result

    def _place(self) -> tuple[str, int, str, str]:
        """A device's backward pass runs in a thread that has none of the user's frames."""
        waiting = None if threading.get_ident() == self._thread else innermost_frame_of(self._thread)
        frames = itertools.chain(callers(sys._getframe(1)), callers(waiting))  # this frame would make a cycle
        own = ((each.f_code.co_filename, each.f_lineno) for each in frames if self._user.has_globals(each.f_globals))
        file, line = next(own, ("", 0))
        caller = next((f"{os.path.basename(path)}, line {number}" for path, number in own), "")
        return file, line, linecache.getline(file, line).strip(), caller

    def before_step(self, optimizer: Optimizer) -> None:
        """Name the tensors, and note what else the update depends on."""
        self._is_paused = True
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        tensors, modes = _of_all_modules()
        names = {id(each): f"parameter {number}" for number, each in enumerate(parameters)}
        names |= {id(tensor): name for name, tensor in tensors.items()}
        in_modules = {id(each) for each in tensors.values()}
        weights = [*(each for each in parameters if id(each) not in in_modules), *tensors.values()]
        named = dict(self._named(names[id(each)], "weights", each) for each in weights)
        settings = {
            f"{key}{f' of group {number}' if number else ''}": repr(value)
            for number, group in enumerate(optimizer.param_groups)
            for key, value in group.items()
            if key not in ("params", "param_names")
        }
        for parameter in parameters:
            for key, value in optimizer.state.get(parameter, {}).items():
                if key == "step":
                    settings.setdefault("step count", repr(float(value)))
                elif isinstance(value, Tensor):
                    named.update([self._named(f"{key} of {names[id(parameter)]}", "moment", value)])
        self._before_the_step = Trace([], [], named, modes, settings, _surroundings())
        self._is_paused = False

    def _named(self, name: str, kind: Any, tensor: Tensor) -> tuple[int, Named]:
        local = fingerprints.local_part(tensor)
        shorter = (torch.float16, torch.bfloat16) if local.is_floating_point() and _has_memory(local) else ()
        rounded = {str(dtype).removeprefix("torch."): _digest(local.to(dtype).to(local.dtype)) for dtype in shorter}
        return self._memory(local).number, Named(name, kind, _digest(local), rounded)

    def finish(self, optimizer: Optimizer) -> Trace | None:
        """Call it after the optimizer's step."""
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        parameters = (fingerprints.local_part(each) for group in optimizer.param_groups for each in group["params"])
        writers = {writer for each in parameters if (writer := self._memory(each).writer) is not None}
        trace = self._before_the_step
        return trace and trace._replace(operations=self._operations, last_writers=sorted(writers))


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > 0


def _generator(arguments: dict[str, Any]) -> _Generator:
    if (own := arguments.get("generator")) is not None:
        return _Generator("the generator's", own)
    device = arguments.get("device") or next((each.device for each in _tensors(list(arguments.values()))), None)
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        return _Generator("CUDA's global", torch.cuda.default_generators[index])
    return _Generator("torch's global", torch.default_generator)


def _other_rngs() -> dict[str, str]:
    return {name: fingerprints.of_generator(each).digest for name, each in fingerprints.OTHER_GLOBAL_RNGS.items()}


def _of_all_modules() -> tuple[dict[str, Tensor], dict[str, str]]:
    """The parameters and buffers, and each module's mode, by names that begin with the outermost module's class."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    inner = {id(child) for module in modules for child in module_contents(module).saved.values()}
    tensors: dict[str, Tensor] = {}
    modes: dict[str, str] = {}
    roots = [module for module in modules if id(module) not in inner]
    for root in sorted(roots, key=lambda root: not any(each.grad is not None for each in nn.Module.parameters(root))):
        label = type(root).__name__
        while label in modes:
            label = f"another {label}"
        for name, module in nn.Module.named_modules(root, prefix=label):
            modes[name], parts = "in train()" if module.training else "in eval()", module_contents(module)
            for key, part in (parts.saved | parts.unsaved_buffers).items():
                if isinstance(part, Tensor) and not nn.parameter.is_lazy(part):
                    tensors[f"{name}.{key}"] = part
    return tensors, modes


def _surroundings() -> dict[str, str]:
    return {
        "the number of threads": str(torch.get_num_threads()),
        "torch's version": str(torch.__version__),
        "use_deterministic_algorithms": str(torch.are_deterministic_algorithms_enabled()),
        "cudnn.benchmark": str(torch.backends.cudnn.benchmark),
        "mkldnn.enabled": str(torch.backends.mkldnn.enabled),
    }
