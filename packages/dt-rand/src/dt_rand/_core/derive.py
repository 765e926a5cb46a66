"""Hashes that turn one seed into many. Their values are a stored format: golden tests pin them."""

from __future__ import annotations

import hashlib
import struct
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .checks import whole_number

MASK32 = 2**32 - 1
MASK64 = 2**64 - 1

Uint64Array = NDArray[np.integer[Any]]  # NumPy's stubs lose the exact dtype in arithmetic with an int
Word = TypeVar("Word", int, Uint64Array)


def derive_words(seed: int, *keys: int | str) -> tuple[int, ...]:
    """Eight independent 64-bit words: BLAKE2b-512 of the arguments, each tagged with its type and length."""
    parts = [b"i%x;" % whole_number("seed", seed)]
    for key in keys:
        if isinstance(key, str):
            text = key.encode("utf-8", "surrogatepass")
            parts.append(b"s%x:%b" % (len(text), text))
        else:
            parts.append(b"i%x;" % whole_number("a key that is not a string", key))
    return struct.unpack("<8Q", hashlib.blake2b(b"".join(parts), person=b"dt-rand 1").digest())


def derive_seed(seed: int, *keys: int | str) -> int:
    """A seed in [0, 2**63) for one purpose. It is a hash, so neighbouring seeds and keys share nothing.

    >>> derive_seed(1, 0) == derive_seed(0, 1)
    False
    """
    return derive_words(seed, *keys)[0] >> 1


def mix64(x: Word) -> Word:
    """SplitMix64's finaliser, for an int or a uint64 array: a bijection in which every bit affects every other."""
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & MASK64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & MASK64
    return x ^ (x >> 31)


def scramble32(counter: int, key: int) -> int:
    """A keyed bijection of 32-bit counters (two passes of MurmurHash3's finaliser).

    torch's CPU generator keeps 32 bits of a seed, so hashed seeds would start to repeat after some 77,000 counters.
    Under a bijection none repeats. Callers put a counter's higher bits into the key.
    """
    x = counter & MASK32
    for half_of_key in (key & MASK32, key >> 32):
        x ^= half_of_key
        x = ((x ^ (x >> 16)) * 0x85EBCA6B) & MASK32
        x = ((x ^ (x >> 13)) * 0xC2B2AE35) & MASK32
        x ^= x >> 16
    return x
