import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dt_rand import KeyedNoise
from dt_rand._core.derive import derive_words
from dt_rand._keyed_noise import noise as _noise
from dt_rand._keyed_noise.philox import philox, round_keys

from ..ranks import device

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ONES = 0xFFFFFFFF


def block(counter, key):
    return [int(word) for word in philox(tuple(torch.tensor([c]) for c in counter), round_keys(key))]


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # the known answers published with Random123
        ([0] * 4, 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ([ONES] * 4, 2**64 - 1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], 0x299F31D0_A4093822, "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox_known_answers(counter, key, expected):
    assert " ".join(f"{word:08x}" for word in block(counter, key)) == expected


@given(
    st.lists(st.integers(-(2**63), 2**63), min_size=2, max_size=2, unique=True),
    st.integers(0, 2**64 - 1),
    st.integers(0, 2**40),
)
def test_randint_follows_the_documented_layout(bounds, sample, step):
    low, high = sorted(bounds)
    key = derive_words(7, "noise", "t", "randint", step >> 32)[0]
    for index, value in enumerate(KeyedNoise(7, "t").randint(low, high, [sample], (2,), step=step)[0].tolist()):
        words = block([index, step & ONES, sample & ONES, sample >> 32], key)
        assert value == low + (sum(word << 32 * i for i, word in enumerate(words)) * (high - low) >> 128)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", ["rand", "randn"])
def test_a_row_ignores_batch_chunking_and_threads(method, dtype, monkeypatch):
    draw = getattr(KeyedNoise(1), method)
    whole = draw(range(3000), (7, 11), dtype=dtype)
    assert whole.shape == (3000, 7, 11)
    assert whole.dtype == dtype
    for ids in ([2999], [5, 1, 5], range(1700, 1733)):
        assert torch.equal(draw(torch.tensor(ids, dtype=torch.int32), (7, 11), dtype=dtype), whole[list(ids)])
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        monkeypatch.setattr(_noise, "_CPU_BLOCKS", 1 << 20)
        assert torch.equal(draw(range(3000), (7, 11), dtype=dtype), whole)
    finally:
        torch.set_num_threads(threads)
    monkeypatch.setattr(_noise, "_CPU_BLOCKS", 3)
    assert torch.equal(draw(range(4), (7, 11), dtype=dtype), whole[:4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_distributions_and_tails(dtype):
    noise = KeyedNoise(2)
    normal = noise.randn(range(2000), (1000,), dtype=dtype).double().flatten()
    assert stats.kstest(normal, "norm").pvalue > 0.001
    for edge in (3, 4):
        assert stats.binomtest(int((normal.abs() > edge).sum()), len(normal), 2 * stats.norm.sf(edge)).pvalue > 0.001
    assert stats.kstest(noise.rand(range(500), (1000,), dtype=dtype).flatten(), "uniform").pvalue > 0.001


def test_randint_is_even_where_a_modulo_would_not_be():
    assert stats.chisquare((KeyedNoise(3).randint(-3, 4, range(70_000)) + 3).bincount()).pvalue > 0.001
    for third in (2**30, 2**61):
        thirds = KeyedNoise(3).randint(0, 3 * third, range(30_000)) // third
        assert stats.chisquare(thirds.bincount()).pvalue > 0.001


def test_neighbours_are_uncorrelated():
    n = 100_000
    ids = torch.arange(n)
    columns = [
        *KeyedNoise(0).randn(ids, (5,)).T,
        KeyedNoise(0).randn(ids + 1),
        KeyedNoise(0).randn(ids + 2**32),
        KeyedNoise(0).randn(ids, step=1),
        KeyedNoise(0).randn(ids, step=2**32),
        KeyedNoise(0).rand(ids),
        KeyedNoise(0, "other").randn(ids),
        KeyedNoise(1).randn(ids),
        KeyedNoise(2**32).randn(ids),
    ]
    for power in (1, 2):
        correlation = torch.corrcoef(torch.stack(columns) ** power) - torch.eye(len(columns))
        assert correlation.abs().max() < 4.5 / math.sqrt(n)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("word", [0, ONES])
def test_extreme_bits_stay_in_range(dtype, word, monkeypatch):
    monkeypatch.setattr(_noise, "philox", lambda *_: [torch.tensor([[word]]) for _ in range(4)])
    noise = KeyedNoise(0)
    assert noise.randn([0], (2,), dtype=dtype).isfinite().all()
    assert noise.rand([0], dtype=dtype).item() == (1 - torch.finfo(dtype).eps / 2 if word else 0)
    assert noise.randint(-(2**63), 2**63, [0]).item() == (2**63 - 1 if word else -(2**63))


def test_it_runs_on_the_device_of_the_ids_without_reading_them():
    ids = torch.empty(5, dtype=torch.int64, device="meta")  # any read of a value raises
    noise = KeyedNoise(0)
    for result in (noise.randn(ids, (3,)), noise.rand(ids, 3), noise.randint(0, 9, ids, [3])):
        assert result.device.type == "meta"
        assert result.shape == (5, 3)
    assert noise.randn([], (3,)).shape == (0, 3)
    assert noise.rand([1], (0, 2)).shape == (1, 0, 2)


def _on_device(rank):
    noise, ids = KeyedNoise(5), torch.arange(100)
    assert torch.equal(noise.rand(ids.to(device()), (9,)).cpu(), noise.rand(ids, (9,)))
    assert torch.equal(noise.randint(0, 2**40, ids, device=device()).cpu(), noise.randint(0, 2**40, ids))
    torch.testing.assert_close(noise.randn(ids.to(device()), (9,)).cpu(), noise.randn(ids, (9,)))
    return noise.rand(ids).tolist()


def test_devices_and_ranks_agree(ranks):
    for values in ranks.run(ranks.fit(2), _on_device):
        assert values == KeyedNoise(5).rand(range(100)).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda n: n.randn(torch.zeros(2)), "tensor of integers"),
        (lambda n: n.randn([2**64]), "64 bits"),
        (lambda n: n.randn([0.5]), "each id must be a whole number"),
        (lambda n: n.randn([0], step=-1), "step must be a whole number, 0 or more"),
        (lambda n: n.randn([0], (2**20, 2**20)), "at most"),
        (lambda n: n.rand([0], dtype=torch.int32), "dtype must be"),
        (lambda n: n.randint(3, 3, [0]), "low < high"),
        (lambda n: n.randint(0, 300, [0], dtype=torch.uint8), "<= 256"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(KeyedNoise(0))
