"""Sampling from a VAE's posterior."""

from __future__ import annotations

import torch
from torch import Tensor

from .stacked import StackedRandomGenerator


def sample_latent(
    moments: Tensor, scale_factor: float = 0.18215, *, generator: torch.Generator | StackedRandomGenerator | None = None
) -> Tensor:
    """Draw from the Gaussian whose mean and log-variance are the two halves of dimension 1, and scale the draw.

    The log-variance is clamped to [-30, 20]. The default scale is that of Stable Diffusion's VAE.

    >>> sample_latent(torch.zeros(2, 8, 4, 4)).shape
    torch.Size([2, 4, 4, 4])
    """
    if moments.ndim < 2 or moments.shape[1] % 2:
        raise ValueError(
            f"sample_latent: dimension 1 must hold mean and logvar, so be even; got {tuple(moments.shape)}."
        )
    mean, logvar = moments.chunk(2, dim=1)
    if generator is None:
        noise = torch.randn_like(mean)
    elif isinstance(generator, torch.Generator):
        noise = torch.randn(mean.shape, generator=generator, dtype=mean.dtype, device=generator.device).to(mean.device)
    else:
        noise = generator.randn_like(mean)
    return (mean + torch.exp(0.5 * logvar.clamp(-30.0, 20.0)) * noise) * scale_factor
