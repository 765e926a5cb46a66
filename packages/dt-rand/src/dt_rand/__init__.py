"""Seeding, data order and noise that depend on the seed and the step, not on the ranks or on what ran before."""

from ._derive import derive_seed
from ._latent import sample_latent
from ._loader import step_loader
from ._mixture import Mixture
from ._noise import KeyedNoise
from ._resumable import ResumableLoader
from ._sampler import StepSampler
from ._seeding import seed_everything, seed_step, seed_worker, seeded
from ._stacked import StackedRandomGenerator
from ._streams import GlobalRNG

__version__ = "0.3.0"
__all__ = [
    "GlobalRNG",
    "KeyedNoise",
    "Mixture",
    "ResumableLoader",
    "StackedRandomGenerator",
    "StepSampler",
    "derive_seed",
    "sample_latent",
    "seed_everything",
    "seed_step",
    "seed_worker",
    "seeded",
    "step_loader",
]
