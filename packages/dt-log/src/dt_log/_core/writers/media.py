"""Turns what users pass as images and histograms into what TensorBoard takes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def as_picture(images: object) -> Tensor:
    """A uint8 (C, H, W) tensor from one image, or from a batch laid out as a grid."""
    import torch

    batch = torch.as_tensor(images).detach().cpu()
    shape = tuple(batch.shape)
    while batch.ndim < 4:
        batch = batch.unsqueeze(0)
    if len(shape) not in (2, 3, 4) or batch.shape[1] not in (1, 3, 4) or not batch.numel():
        raise ValueError(f"An image is (H, W), (C, H, W) or (N, C, H, W) with 1, 3 or 4 channels, got {shape}.")
    if batch.is_floating_point() or batch.dtype == torch.bool:
        batch = (batch.float().nan_to_num() * 255).round()
    batch = batch.clamp(0, 255).to(torch.uint8)
    return batch[0] if len(batch) == 1 else _grid(batch)


def _grid(batch: Tensor) -> Tensor:
    """The images in a roughly square grid, with a black line between them."""
    count, channels, height, width = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    grid = batch.new_zeros(channels, rows * (height + 1) - 1, columns * (width + 1) - 1)
    for index, image in enumerate(batch):
        row, column = divmod(index, columns)
        top, left = row * (height + 1), column * (width + 1)
        grid[:, top : top + height, left : left + width] = image
    return grid


def finite_values(values: object) -> Tensor:
    """A flat float64 tensor without NaN and infinities. ``SummaryWriter`` would turn bfloat16 into float16."""
    import torch

    flat = torch.as_tensor(values).detach().cpu().double().flatten()
    return flat[flat.isfinite()]
