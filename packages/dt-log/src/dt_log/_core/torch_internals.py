"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

from types import FrameType

COMPILER_PACKAGE = "torch._dynamo"


def is_compiler_frame(frame: FrameType) -> bool:
    """Whether the frame is one of the wrappers that torch.compile puts around a call."""
    return frame.f_globals.get("__package__") == COMPILER_PACKAGE
