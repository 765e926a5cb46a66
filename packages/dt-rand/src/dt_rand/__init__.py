"""Seeding, data order and noise that depend on the seed and the step, not on the ranks or on what ran before."""

from typing import TYPE_CHECKING

from ._core import optional as _optional
from ._core.derive import derive_seed
from ._core.global_rng import GlobalRNG
from ._core.latent import sample_latent
from ._core.seeding import seed_everything, seed_step, seed_worker, seeded
from ._core.stacked import StackedRandomGenerator

if TYPE_CHECKING:
    from ._keyed_noise.noise import KeyedNoise
    from ._loaders.mixture import Mixture
    from ._loaders.resumable import ResumableLoader
    from ._loaders.sampler import StepSampler
    from ._loaders.step_loader import step_loader
    from ._streaming.stream import Stream

__version__ = "0.4.0"

__all__ = [
    "GlobalRNG",
    "KeyedNoise",
    "Mixture",
    "ResumableLoader",
    "StackedRandomGenerator",
    "StepSampler",
    "Stream",
    "derive_seed",
    "sample_latent",
    "seed_everything",
    "seed_step",
    "seed_worker",
    "seeded",
    "step_loader",
]

_optional.load_on_first_use(
    globals(),
    {
        "KeyedNoise": "_keyed_noise.noise",
        "Mixture": "_loaders.mixture",
        "ResumableLoader": "_loaders.resumable",
        "StepSampler": "_loaders.sampler",
        "Stream": "_streaming.stream",
        "step_loader": "_loaders.step_loader",
    },
)
_optional.open_pickles_from(["_derive", "_latent", "_mixture", "_noise", "_seeding", "_stacked", "_streams"])
