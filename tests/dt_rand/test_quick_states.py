import random

import numpy as np
import torch

from dt_rand._core.rng_states import GLOBAL_GENERATORS, get_state, set_state
from dt_rand._loaders.quick_states import read_state


def _set_only_the_gaussians(value):
    version, words, _ = random.getstate()
    random.setstate((version, words, value))
    np.random.set_state(np.random.get_state(legacy=False) | {"has_gauss": 1, "gauss": value})


def test_the_quick_reading_follows_every_change():
    chooser, generators = random.Random(0), list(GLOBAL_GENERATORS.values())
    earlier = [(generator, get_state(generator)) for generator in generators]
    changes = [
        lambda: None,
        random.random,
        lambda: random.gauss(0, 1),  # every second one only takes the value that was kept back
        lambda: random.seed(chooser.randrange(2)),
        np.random.rand,
        np.random.randn,
        lambda: np.random.binomial(100, 0.4),
        lambda: np.random.seed(chooser.randrange(2)),
        lambda: torch.randn(1),
        lambda: _set_only_the_gaussians(chooser.random()),
        lambda: set_state(*chooser.choice(earlier)),
    ]
    for _ in range(2000):
        chooser.choice(changes)()
        for generator in generators:
            earlier.append((generator, get_state(generator)))
            assert read_state(generator) == earlier[-1][1]
        del earlier[:-30]


def test_numpy_with_another_bit_generator():
    usual = np.random.get_bit_generator()
    try:
        for source in (np.random.PCG64(0), np.random.MT19937(0), np.random.MT19937(1)):
            np.random.set_bit_generator(source)
            assert read_state(GLOBAL_GENERATORS["numpy"]) == get_state(GLOBAL_GENERATORS["numpy"])
    finally:
        np.random.set_bit_generator(usual)
