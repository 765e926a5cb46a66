"""Seeding and sampling under the names and call shapes that copied ``utils.py`` files use."""

from __future__ import annotations

import random

import numpy as np
import torch

from ._core.checks import whole_number
from ._core.latent import sample_latent as sample
from ._core.stacked import StackedRandomGenerator

__all__ = ["StackedRandomGenerator", "fixseed", "sample"]


def fixseed(seed: int) -> None:
    """Seed ``random``, ``numpy.random`` and ``torch`` with ``seed`` itself, and turn cuDNN's benchmark off."""
    seed = whole_number("seed", seed)
    if not 0 <= seed < 2**32:
        raise ValueError(f"fixseed: NumPy takes seeds from 0 to 2**32 - 1, got {seed}. seed_everything takes any.")
    torch.backends.cudnn.benchmark = False
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
