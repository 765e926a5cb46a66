"""What serves the process and not the run, and so stays as it was built: locks, loggers, groups, clients."""

from __future__ import annotations

import functools
import io
import logging
import re
import threading
import types
import weakref
from typing import Any

from ..nodes import Built, Handler, Match, Node
from ..saved import ABSENT, RESOURCE, Record

_BASES = (
    *(types.ModuleType, types.CodeType, types.MappingProxyType, weakref.ref, weakref.ProxyType),
    *(property, staticmethod, classmethod, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(io.IOBase, threading.Thread, logging.Filterer, functools.cached_property),
)
# The classes in these modules, and in the modules below them.
_MODULES = (
    # The process
    *("_thread", "threading", "multiprocessing.synchronize", "concurrent", "asyncio", "_asyncio", "contextlib", "os"),
    *("logging", "tempfile", "weakref", "_weakrefset", "re", "regex", "_regex", "inspect", "typing", "_abc"),
    *("functools", "operator", "_contextvars", "torch", "triton", "accelerate.state"),
    # Displays and trackers
    *("tqdm", "rich", "tensorboard", "tensorboardX", "wandb", "mlflow", "pygame", "matplotlib"),
    # Clients
    *("http", "urllib", "urllib3", "requests", "httpx", "aiohttp", "grpc", "botocore", "boto3", "fsspec", "s3fs"),
    *("huggingface_hub", "openai", "anthropic", "redis", "sqlite3"),
    # Readers of data
    *("pyarrow.parquet", "pyarrow._fs", "h5py", "tokenizers", "sentencepiece", "tiktoken"),
)
_STATE_IN_TORCH = ("torch.distributed.algorithms", "torch.distributions", "torch.quasirandom", "torch.utils.data")
_DT_MODULE = re.compile(r"\bdt_(ckpt|dist|log|rand)($|\._|\.compat)")  # it may be vendored


def _is_below(module: str, parents: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"{parent}." for parent in parents))


@functools.lru_cache(1024)
def _is_resource_class(kind: type) -> bool:
    module = str(kind.__module__)
    if issubclass(kind, _BASES) or _DT_MODULE.search(module):
        return True
    return _is_below(module, _MODULES) and not _is_below(module, _STATE_IN_TORCH)


class _ResourceHandler(Handler):
    """One that the run has put into a list is left out of it."""

    kind = RESOURCE
    has_identity = False

    def matches(self, value: object) -> bool:
        kind: type = type(value)
        return _is_resource_class(kind)

    def summary(self, built: Built) -> object:
        return RESOURCE

    def is_stored_whole(self, node: Node) -> bool:
        return False

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> None:
        record["kind"] = RESOURCE

    def new(self, match: Match) -> object:
        return ABSENT if "kind" in match.record else match.stored


RESOURCES = _ResourceHandler()
