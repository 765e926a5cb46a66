"""One torch generator per row of a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import whole_number
from .rng_states import get_state, set_state
from .versions import check_version


class StackedRandomGenerator:
    """Draws batches in which row ``i`` comes from ``torch.Generator(device).manual_seed(seeds[i] % 2**32)``.

    A seed's picture therefore does not depend on the batch it is in. The methods take ``dtype=``, ``device=``,
    ``layout=`` and ``requires_grad=`` as torch's do.

    Args:
        device: Where the generators live and the results go.
        seeds: One integer per row.
        draw_on_cpu: Draw on the CPU and move the result, for the same values on any device.

    Attributes:
        generators: The rows' ``torch.Generator`` objects.

    >>> pair = StackedRandomGenerator("cpu", [3, 4]).randn((2, 5))
    >>> torch.equal(pair[1], torch.randn(5, generator=torch.Generator().manual_seed(4)))
    True
    """

    def __init__(
        self, device: torch.device | str | int, seeds: Iterable[int] | Tensor, *, draw_on_cpu: bool = False
    ) -> None:
        self._device = torch.device(device)
        self._draw_device = torch.device("cpu") if draw_on_cpu else self._device
        if isinstance(seeds, Tensor):
            seeds = seeds.tolist()
        self.generators = [
            torch.Generator(self._draw_device).manual_seed(whole_number("each seed", seed) % 2**32) for seed in seeds
        ]

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Older pickles have the generators under another name."""
        vars(self).update({name.replace("_generators", "generators"): value for name, value in attributes.items()})

    def randn(self, size: Sequence[int], **options: Any) -> Tensor:
        """Standard normal values. ``size[0]`` is the number of seeds."""
        return self._fill(size, Tensor.normal_, **options)

    def randn_like(self, input: Tensor) -> Tensor:
        """``randn`` with the shape, dtype and device of ``input``."""
        return self.randn(input.shape, dtype=input.dtype, layout=input.layout, device=input.device)

    def rand(self, size: Sequence[int], **options: Any) -> Tensor:
        """Uniform values in [0, 1)."""
        return self._fill(size, Tensor.uniform_, **options)

    def randint(self, low: int = 0, high: int | None = None, *, size: Sequence[int], **options: Any) -> Tensor:
        """Integers in [low, high), or in [0, low) when only one bound is given."""
        bounds = (0, low) if high is None else (low, high)
        options["dtype"] = options.get("dtype") or torch.int64
        return self._fill(size, lambda row, generator: row.random_(*bounds, generator=generator), **options)

    def _fill(
        self,
        size: Sequence[int],
        draw: Callable[..., Tensor],
        *,
        device: torch.device | str | int | None = None,
        requires_grad: bool = False,
        **options: Any,
    ) -> Tensor:
        if len(size) == 0 or size[0] != len(self.generators):
            raise ValueError(
                f"StackedRandomGenerator has {len(self.generators)} seeds, but size is {tuple(size)}. "
                "The first dimension must be the number of seeds."
            )
        out = torch.empty(tuple(size), device=self._draw_device, **options)
        with torch.inference_mode():  # rows of an inference alias skip autograd's bookkeeping, a third of the time
            alias = out.new_empty(0).set_(out.untyped_storage(), 0, out.shape, out.stride())
            for row, generator in zip(alias.unbind(), self.generators, strict=True):
                draw(row, generator=generator)
        return out.to(self._device if device is None else device).requires_grad_(requires_grad)

    def state_dict(self) -> dict[str, Any]:
        """The generators' positions as plain values."""
        states = list(map(get_state, self.generators))
        return {"version": 1, "device": self._draw_device.type, "generators": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state_dict()``."""
        check_version("StackedRandomGenerator", state, version=1, package="dt-rand")
        count, device_type = len(self.generators), self._draw_device.type
        if len(state["generators"]) != count or state["device"] != device_type:
            raise ValueError(
                f"StackedRandomGenerator: the state has {len(state['generators'])} generators on {state['device']}, "
                f"this object {count} on {device_type}. Build it with the same arguments."
            )
        for generator, text in zip(self.generators, state["generators"], strict=True):
            set_state(generator, text)
