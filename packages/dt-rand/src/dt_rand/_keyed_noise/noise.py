"""Noise keyed by sample id. Its values are a stored format: golden tests pin them.

Philox turns a key and a counter into a *block* of four random 32-bit words. The key is a hash of the seed, the stream
and the kind of draw. The counter is (block number in the row, step, low half of the id, high half of the id). Each
block gives one, two or four of a row's values.

A block gives four floats of up to 32 bits, two float64 or one integer, in row-major order. A uniform is the top bits
that its dtype can hold, so it is never 1.0. Normals come from Box-Muller, and end at 6.7 sigma, or 8.5 in float64. An
integer is ``low + (x * (high - low) >> 128)`` for the block ``x``, word 0 lowest, so its bias is below 2**-64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import whole_number
from .._core.derive import MASK32, derive_words
from .philox import Words, philox, round_keys

Ids = Tensor | Iterable[int]
Shape = int | Sequence[int]
Device = torch.device | str | int | None

_CPU_BLOCKS = 1 << 15  # Philox blocks per chunk: the working tensors stay in the cache
_DEVICE_BLOCKS = 1 << 20  # on an accelerator, few kernel launches matter more
_PRECISION = {torch.float16: 11, torch.bfloat16: 8, torch.float32: 24, torch.float64: 53}


class _Distribution(NamedTuple):
    """How Philox's blocks become values."""

    name: str  # part of the key, so that randn and rand share nothing
    values_per_block: int
    convert: Callable[[Words], Sequence[Tensor]]  # gives one tensor for each of a block's values


class KeyedNoise:
    """Stateless noise: a row depends on (seed, stream, step, id) and on nothing else.

    Results have the shape ``(len(ids), *shape)`` and are on the ids' device unless ``device`` is given. Use one
    ``stream`` name per purpose. An id that appears twice gets the same row twice.

    >>> noise = KeyedNoise(0, "diffusion")
    >>> torch.equal(noise.randn([5, 9], (4,), step=3)[1], noise.randn([9], (4,), step=3)[0])
    True
    """

    def __init__(self, seed: int, stream: str = "") -> None:
        if not isinstance(stream, str):
            raise TypeError(f"KeyedNoise: stream must be a string, got {stream!r}.")
        self._seed = whole_number("seed", seed)
        self._stream = stream

    def randn(
        self, ids: Ids, shape: Shape = (), *, step: int = 0, dtype: torch.dtype | None = None, device: Device = None
    ) -> Tensor:
        """Standard normal values. Devices agree to rounding."""
        dtype = _float_dtype(dtype)
        if dtype == torch.float64:
            normal = _Distribution("randn", 2, _normal64)
        else:
            normal = _Distribution("randn", 4, _normal32)
        return self._draw(normal, ids, shape, step, dtype, device)

    def rand(
        self, ids: Ids, shape: Shape = (), *, step: int = 0, dtype: torch.dtype | None = None, device: Device = None
    ) -> Tensor:
        """Uniform values in [0, 1), identical on every device."""
        dtype = _float_dtype(dtype)
        if dtype == torch.float64:
            uniform = _Distribution("rand", 2, _uniform64)
        else:
            uniform = _Distribution("rand", 4, functools.partial(_uniform32, _PRECISION[dtype]))
        return self._draw(uniform, ids, shape, step, dtype, device)

    def randint(
        self,
        low: int,
        high: int,
        ids: Ids,
        shape: Shape = (),
        *,
        step: int = 0,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> Tensor:
        """Integers in [low, high), identical on every device. Each takes 128 bits, so any bias is below 2**-64."""
        low, high = whole_number("low", low), whole_number("high", high)
        dtype = dtype or torch.int64
        if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
            raise TypeError(f"KeyedNoise.randint: dtype must be an integer type, got {dtype}.")
        least, most = torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, 2**63 - 1)
        if not least <= low < high <= most + 1:
            raise ValueError(
                f"KeyedNoise.randint: {dtype} needs {least} <= low < high <= {most + 1}, got {low}, {high}."
            )
        integers = _Distribution("randint", 1, functools.partial(_integers, low, high))
        return self._draw(integers, ids, shape, step, dtype, device)

    def _draw(
        self, distribution: _Distribution, ids: Ids, shape: Shape, step: int, dtype: torch.dtype, device: Device
    ) -> Tensor:
        step = whole_number("step", step, 0)
        if not isinstance(shape, Sequence):
            shape = [shape]
        sizes = [whole_number("each size in shape", size, 0) for size in shape]
        longest_row = distribution.values_per_block * 2**32
        if math.prod(sizes) > longest_row:
            raise ValueError(f"KeyedNoise: a row holds at most {longest_row} values, got shape {tuple(sizes)}.")
        id_column = _id_tensor(ids, device)[:, None]
        key = derive_words(self._seed, "noise", self._stream, distribution.name, step >> 32)[0]
        out = id_column.new_empty((len(id_column), math.prod(sizes)), dtype=dtype)
        with torch.inference_mode():  # a tenth faster; `out` was made outside, so it is an ordinary tensor
            _fill(out, distribution, id_column, step, key)
        return out.view(len(id_column), *sizes)


def _fill(out: Tensor, distribution: _Distribution, id_column: Tensor, step: int, key: int) -> None:
    """Fill one row of ``out`` per id, a chunk at a time: several short rows, or a part of a long one."""
    keys = round_keys(key)
    per_block = distribution.values_per_block
    blocks_per_row = math.ceil(out.shape[1] / per_block)
    chunk = _CPU_BLOCKS if out.device.type == "cpu" else _DEVICE_BLOCKS
    for first_block in range(0, blocks_per_row, chunk):
        block_numbers = torch.arange(first_block, min(first_block + chunk, blocks_per_row), device=out.device)[None]
        columns = slice(first_block * per_block, (first_block + chunk) * per_block)
        rows_per_chunk = chunk // block_numbers.shape[1]
        for first_row in range(0, len(out), rows_per_chunk):
            rows = slice(first_row, first_row + rows_per_chunk)
            ids = id_column[rows]
            step_word = ids.new_full((1, 1), step & MASK32)
            counter = block_numbers.clone(), step_word, ids & MASK32, (ids >> 32).bitwise_and_(MASK32)
            target = out[rows, columns]
            for offset, values in enumerate(distribution.convert(philox(counter, keys))):
                slots = target[:, offset::per_block]
                slots.copy_(values[:, : slots.shape[1]])  # a row may end within its last block


def _float_dtype(dtype: torch.dtype | None) -> torch.dtype:
    dtype = dtype or torch.get_default_dtype()
    if dtype not in _PRECISION:
        raise TypeError(f"KeyedNoise: dtype must be float16, bfloat16, float32 or float64, got {dtype}.")
    return dtype


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _id_tensor(ids: Ids, device: Device) -> Tensor:
    if not isinstance(ids, Tensor):
        numbers = [whole_number("each id", value) for value in ids]
        for number in numbers:
            if not -(2**63) <= number < 2**64:
                raise ValueError(f"KeyedNoise: ids must fit in 64 bits, got {number}.")
        return torch.tensor([_signed(number) for number in numbers], dtype=torch.int64, device=device)
    if ids.ndim != 1 or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ValueError(f"KeyedNoise: ids must be a 1-d tensor of integers, got {ids.dtype} {tuple(ids.shape)}.")
    return ids.to(device, torch.int64, non_blocking=ids.device.type == "cpu")


def _uniform32(bits: int, words: Words) -> list[Tensor]:
    """Only as many bits as the dtype holds, so that nothing rounds up to 1."""
    return [(word >> (32 - bits)).float().mul_(2.0**-bits) for word in words]


def _uniform64(words: Words) -> list[Tensor]:
    return [((high << 21) | (low >> 11)).double().mul_(2.0**-53) for high, low in (words[:2], words[2:])]


def _box_muller(uniform: Tensor, angle: Tensor) -> list[Tensor]:
    """``uniform`` is in (0, 1], so the radius is finite."""
    radius = uniform.log_().mul_(-2.0).sqrt_()
    return [angle.cos().mul_(radius), angle.sin_().mul_(radius)]


def _normal32(words: Words) -> list[Tensor]:
    values = []
    for first, second in (words[:2], words[2:]):
        values += _box_muller(first.float().add_(0.5).mul_(2.0**-32), second.float().mul_(math.tau * 2.0**-32))
    return values


def _normal64(words: Words) -> list[Tensor]:
    first, second = _uniform64(words)
    return _box_muller(first.add_(2.0**-53), second.mul_(math.tau))


def _integers(low: int, high: int, words: Words) -> list[Tensor]:
    """low + floor(x * (high - low) / 2**128) for the 128-bit x in ``words``, by long multiplication in base 2**32."""
    span = high - low
    digits = [torch.zeros_like(words[0])] * 7  # of x * span, lowest first
    for place, factor in enumerate((span & MASK32, (span >> 32) & MASK32, span >> 64)):
        if factor:
            carry = torch.zeros_like(words[0])
            for index, word in enumerate(words, place):
                total = word * factor + digits[index] + carry  # below 2**64, so its bits are exact
                digits[index], carry = total & MASK32, (total >> 32) & MASK32
            digits[place + 4] = carry
    quotient = (digits[5] << 32) | digits[4]  # dividing by 2**128 drops four digits
    return [quotient + low]
