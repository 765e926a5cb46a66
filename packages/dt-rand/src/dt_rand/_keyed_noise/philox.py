"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) in int64 tensor operations, which every device has."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.derive import MASK32

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

Words = tuple[Tensor, Tensor, Tensor, Tensor]


def _constant(value: int) -> Tensor:
    return torch.tensor(value, device="cpu")  # cheaper to pass than an int; a CPU scalar goes with any device


_MULTIPLIER_0, _MULTIPLIER_1 = map(_constant, _MULTIPLIERS)
_MASK = _constant(MASK32)
_SHIFT = _constant(32)


def round_keys(key: int) -> list[tuple[Tensor, Tensor]]:
    """The ten pairs of round keys for a 64-bit key, low word first."""
    low, high = key & MASK32, key >> 32
    keys = []
    for _ in range(10):
        keys += [low, high]
        low = (low + _KEY_STEPS[0]) & MASK32
        high = (high + _KEY_STEPS[1]) & MASK32
    scalars = torch.tensor(keys, device="cpu").unbind()
    return list(zip(scalars[::2], scalars[1::2], strict=True))


def philox(counter: Words, keys: list[tuple[Tensor, Tensor]]) -> Words:
    """Encrypt four broadcastable tensors of 32-bit words. They are overwritten.

    A round multiplies words 0 and 2 by constants. The low halves of the products become words 3 and 1. The high
    halves, XORed with the old words 3 and 1 and with a key, become words 2 and 0.

    Products wrap around in int64, which keeps their bits. Words 1 and 3 keep the whole product between rounds; the
    high half is masked off where they are used.
    """
    word0, word1, word2, word3 = counter
    scratch = word0.new_empty(0)

    def mix(word: Tensor, product: Tensor, key: Tensor) -> Tensor:
        """``word ^ high half of product ^ key``, with as few passes over full-size tensors as the shapes allow.

        The counter's words are rows, columns or scalars. Leaving each small until it meets a larger one saves most of
        two rounds.
        """
        if word.shape == product.shape:
            high_half = torch.bitwise_right_shift(product, _SHIFT, out=scratch.resize_(product.shape))
            word.bitwise_xor_(high_half)
        elif word.numel() == 1:
            key = key ^ word.view(())
            word = product >> _SHIFT
        else:
            word = (product >> _SHIFT) ^ word
        return word.bitwise_xor_(key).bitwise_and_(_MASK)

    for key0, key1 in keys:
        product0 = word0.mul_(_MULTIPLIER_0)
        product2 = word2.mul_(_MULTIPLIER_1)
        word0, word2 = mix(word1, product2, key0), mix(word3, product0, key1)
        word1, word3 = product2, product0
    return word0, word1.bitwise_and_(_MASK), word2, word3.bitwise_and_(_MASK)
