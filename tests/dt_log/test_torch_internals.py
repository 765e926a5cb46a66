"""Each private name of torch that the package uses still exists."""

import sys

import torch

from dt_log._core.torch_internals import is_compiler_frame


def test_the_compilers_wrappers_are_recognised():
    def callers_frame():
        return sys._getframe(1)

    assert is_compiler_frame(torch.compiler.disable(callers_frame)())
    assert not is_compiler_frame(callers_frame())
