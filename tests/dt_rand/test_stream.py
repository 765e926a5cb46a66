import collections
import gc
import itertools
import json
import multiprocessing
import random
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from dt_rand import Stream, step_loader

GOLDEN = Path(__file__).parent.parent / "fixtures" / "streams-v1.json"


def take(loader, count):
    return list(itertools.islice(loader, count))


class Reader:
    """Shuffles, and draws from every kind of generator."""

    def __init__(self):
        self.own = np.random.default_rng()

    def __call__(self, shard):
        name, length = shard
        order = list(range(length))
        random.shuffle(order)
        for record in order:
            yield name, record, float(np.random.randn()), torch.rand(1).item(), self.own.random()


def _ranks(shards, lanes, size, world_size, **options):
    return [
        step_loader(
            Stream(shards, Reader(), lanes=lanes),
            size,
            seed=3,
            collate_fn=list,
            rank=rank,
            world_size=world_size,
            **options,
        )
        for rank in range(world_size)
    ]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("case", range(30))
def test_the_batches_are_those_of_one_unbroken_process(case):
    choose = random.Random(case)
    lanes = choose.choice([1, 2, 4, 6, 12])
    shards = [(name, choose.choice([0, 0, 1, 2, 5, 17])) for name in range(lanes + choose.randrange(9))] + [(99, 3)]
    size = {0: lanes * choose.randint(1, 3), choose.randint(1, 9): lanes * choose.randint(1, 3)}
    skip = {choose.randrange(12): choose.randrange(3)}
    stops = [*sorted(choose.choices(range(13), k=3)), 14]
    unbroken = take(_ranks(shards, lanes, size, 1, skip=skip)[0], stops[-1])

    batches, states = [], None
    for stop in stops:
        parts = choose.choice([count for count in range(1, lanes + 1) if lanes % count == 0])
        microbatches = choose.choice([None, parts])
        world_size = choose.randint(1, parts) if microbatches else parts
        workers = choose.choice([0, 0, 1, 2, 3]) if world_size <= 2 else 0
        loaders = _ranks(shards, lanes, size, world_size, skip=skip, microbatches=microbatches, num_workers=workers)
        for loader in loaders if states else ():
            loader.load_state_dict(states)
        for of_ranks in zip(*(take(loader, stop - len(batches)) for loader in loaders), strict=True):
            pieces = itertools.chain.from_iterable(of_ranks) if microbatches else of_ranks
            batches.append(list(itertools.chain.from_iterable(pieces)))
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
    assert batches == unbroken


@pytest.mark.parametrize(("count", "lanes"), [(4, 4), (7, 3), (1500, 8)])
def test_each_shard_is_read_once_in_each_epoch_in_another_order(count, lanes):
    opened = []

    def read(shard):
        opened.append(shard)
        yield from [shard, shard]

    steps = -(-3 * count // lanes)
    batches = take(step_loader(Stream(range(count), read, lanes=lanes), 2 * lanes, seed=0, collate_fn=list), steps)
    epochs = [tuple(opened[first : first + count]) for first in range(0, 3 * count, count)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(count))] * 3
    assert len(set(epochs)) == 3
    assert collections.Counter(itertools.chain(*batches)) == collections.Counter(opened * 2)


def test_a_resume_reads_one_shard_for_each_lane_and_touches_no_rng():
    opened = []

    def read(shard):
        opened.append(shard)
        return ((shard, random.random()) for _ in range(10))

    first, second = (step_loader(Stream(range(50), read, lanes=4), 8, seed=0, collate_fn=list) for _ in range(2))
    batches = iter(first)
    take(batches, 502)
    second.load_state_dict(first.state_dict())
    opened.clear()
    before = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    assert take(second, 1) == take(batches, 1)
    assert len(opened) == 4
    assert before == (random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())


def test_start_step_and_skip_read_up_to_their_place(capsys):
    shards = [(name, 9) for name in range(5)]
    plain = take(_ranks(shards, 2, 4, 1)[0], 30)
    assert take(_ranks(shards, 2, 4, 1, skip={3: 20})[0], 10) == plain[:3] + plain[23:]
    assert capsys.readouterr().err == ""
    assert take(_ranks(shards, 2, 4, 1, start_step=25)[0], 5) == plain[25:]
    assert "from its start up to step 25" in capsys.readouterr().err


def test_the_order_the_seeds_and_the_state_are_stored_formats():
    def read(shard):
        return ([shard, random.getrandbits(32), int(np.random.randint(2**31)), torch.initial_seed()] for _ in range(3))

    def loader():
        return step_loader(Stream(["a", "b", "c"], read, lanes=2), 4, seed=1, collate_fn=list)

    golden, resumed = json.loads(GOLDEN.read_text()), loader()
    assert take(loader(), 4) == golden["batches"]
    resumed.load_state_dict(golden["state after 2"])
    assert take(resumed, 2) == golden["batches"][2:]


def _all_kinds(shard):
    for number in range(3):
        image = torch.rand(4, 5, 3)
        yield {
            "channels last": image.permute(2, 0, 1),
            "strided": image[::2, 1].bfloat16()[:, ::2],
            "column": torch.arange(6).view(1, 6)[:, 2],
            "scalar": torch.tensor(number > 0),
            "empty": torch.zeros(0, 2),
            "conjugate": torch.tensor([1j]).conj(),
            "array": np.arange(shard + 3, dtype=np.uint16)[:3],
            "large": torch.rand(50_000),
            "in a worker": get_worker_info() is not None,
        }


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_change_no_value_or_layout_and_read_sees_no_worker(context):
    def loader(**options):
        return step_loader(Stream(range(5), _all_kinds, lanes=4), 8, seed=0, **options)

    for own, theirs in zip(take(loader(), 3), loader(num_workers=2, multiprocessing_context=context), strict=False):
        torch.testing.assert_close(own, theirs, rtol=0, atol=0)
        assert own["channels last"].stride() == theirs["channels last"].stride()


class _MakesItsGeneratorLate:
    generator = None

    def draw(self):
        self.generator = self.generator or random.Random()
        return self.generator.random()

    def read(self, shard):
        return (self.draw() for _ in range(4))

    def collate(self, samples):
        return [*samples, self.draw(), random.random()]


def test_generators_that_read_and_collate_make_at_first_use_are_seeded():
    def loader():
        stream = Stream(range(3), _MakesItsGeneratorLate().read, lanes=2)
        return step_loader(stream, 2, seed=0, collate_fn=_MakesItsGeneratorLate().collate)

    first, second = loader(), loader()
    take(batches := iter(first), 3)
    second.load_state_dict(first.state_dict())
    assert take(second, 9) == take(batches, 9)


def _lines(path):
    yield from Path(path).read_text().split()


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{name}.txt" for name in "abcd"]
    for path in paths:
        path.write_text(" ".join(f"{path.stem}{number}" for number in range(9)))
    return paths


def _over(files, read=_lines, lanes=2, size=4, **options):
    return step_loader(Stream(files, read, lanes=lanes), size, seed=0, collate_fn=list, **options)


def _resumed(saved, loader):
    take(saved, 2)
    loader.load_state_dict(saved.state_dict())
    return loader


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text + " more", r"\.txt.* has changed: it had 26 bytes, and has 31"),
        (str.upper, r"\.txt.* now gives other samples"),
        (lambda text: text.replace(" ", "_"), r"\.txt.* now ends before sample 3"),
    ],
)
def test_a_changed_shard_is_named_and_the_way_on_works(files, change, cause, workers):
    take(saved := _over(files), 2)
    for path in files:
        path.write_text(change(path.read_text()))
    strict, lenient = _over(files, num_workers=workers), _over(files, verify=False)
    for loader in (strict, lenient):
        loader.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match=f"{cause}.*verify=False"):
        take(strict, 1)
    assert len(take(lenient, 1)[0]) == 4


def test_a_read_that_does_not_repeat_is_named(files):
    def read(path):
        generator = np.random.default_rng()
        return (generator.random() for _ in _lines(path))

    with pytest.raises(ValueError, match="read does not repeat itself.*global generators"):
        take(_resumed(_over(files, read), _over(files, read)), 1)


def test_other_shards_lanes_or_settings_are_refused_as_the_state_is_loaded(files):
    for loader, message in [
        (_over(files[:3]), "had 4 shards, and now has 3"),
        (_over(files[::-1]), "another order"),
        (_over(files, lanes=4), "Pass lanes=2"),
        (_over(files, size=8), "number of samples so far was 8 and is now 16"),
        (_over(files, skip={1: 1}), "number of samples so far"),
        (_over(files, start_step=7), r"skip=\{2: count\}"),
    ]:
        with pytest.raises(ValueError, match=message):
            _resumed(_over(files), loader)
    with pytest.raises(ValueError, match="reads lane 1, and another rank"):
        _resumed(_over(files, rank=0, world_size=2), _over(files))
    with pytest.raises(ValueError, match="not that of a Stream"):
        _resumed(step_loader(range(9), 4, seed=0), _over(files))
    with pytest.raises(ValueError, match="that of a Stream"):
        _resumed(_over(files), step_loader(range(9), 4, seed=0))
    with pytest.raises(ValueError, match="different lists of shards"):
        _over(files).load_state_dict([_over(files).state_dict(), _over(files[::-1]).state_dict()])


def test_shards_that_have_moved_or_are_now_text_continue(files, tmp_path):
    expected = take(_over(files), 9)[2:]
    assert take(_resumed(_over(files), _over(list(map(str, files)))), 7) == expected
    take(saved := _over(files), 2)
    moved = _over([path.rename(tmp_path / f"moved-{path.name}") for path in files], verify=False)
    moved.load_state_dict(saved.state_dict())
    assert take(moved, 7) == expected


def _fails_until_mended(path):
    for line in _lines(path):
        if line == "c5" and not path.with_name("mended").exists():
            raise OSError("connection reset")
        yield line


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_names_the_shard_and_loses_no_position(files, tmp_path, workers):
    loader = _over(files, _fails_until_mended, num_workers=workers)
    got = []
    others = set(multiprocessing.active_children())
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"sample 5 of shard 2 .*c\.txt.*OSError: connection reset"):
            got.extend(itertools.islice(batches, 20))
        assert loader.state_dict()["step"] == len(got)
        assert set(multiprocessing.active_children()) <= others
    (tmp_path / "mended").touch()
    assert got + take(batches, 20 - len(got)) == take(_over(files), 20)


def test_a_state_that_is_loaded_during_the_loop_takes_effect(files):
    loader = _over(files)
    take(batches := iter(loader), 2)
    state, later = loader.state_dict(), take(batches, 3)
    loader.load_state_dict(state)
    assert take(batches, 3) == later


@pytest.mark.parametrize("is_a_stream", [False, True])
def test_a_look_at_a_batch_within_the_loop_moves_nothing(files, is_a_stream):
    loader = _over(files) if is_a_stream else step_loader(range(99), 4, seed=0, collate_fn=list)
    expected, batches = take(loader, 5), iter(loader)
    first = take(batches, 3)
    next(iter(loader))
    assert loader.state_dict()["step"] == 3
    assert first + take(batches, 2) == expected


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_with_the_loop(files, persistent):
    others = set(multiprocessing.active_children())
    loader = _over(files, num_workers=5, persistent_workers=persistent)
    gc.disable()
    try:
        for _ in loader:
            assert len(set(multiprocessing.active_children()) - others) == 2  # one for each lane
            break
        assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda files: _over(files[0].parent.glob("*")), r"sorted\(folder.glob"),
        (lambda files: _over(set(files)), "same order"),
        (lambda files: _over(str(files[0])), "got a str"),
        (lambda files: _over([]), "no shards"),
        (lambda files: _over(files, _lines(files[0])), "read must be a function"),
        (lambda files: _over(files, lanes=8), "Pass lanes=4 or fewer"),
        (lambda files: _over(files, lanes=3), "among 3 lanes. Use a multiple of 3, such as 6"),
        (lambda files: _over(files, microbatches=4), "lanes=2 does not divide among 4 microbatches"),
        (lambda files: _over(files, lanes=4, rank=0, world_size=3), "microbatches=4"),
        (lambda files: _over(files, with_index=True), "no indices"),
        (lambda files: _over(files, seeding="batch"), "seeded for each sample"),
        (lambda files: take(_over(files, lambda path: []), 1), "nothing for 4 shards in a row"),
        (lambda files: take(_over(files, lambda path: None), 1), "NoneType.* is not iterable"),
        (lambda files: take(_over(files, Path.read_text), 1), "returned a str, and must yield"),
        (lambda files: take(_over(files, worker=2), 1), "worker"),
    ],
)
def test_misuse_says_what_to_pass(files, make, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        make(files)


def _pinned(rank):
    stream = Stream(range(4), lambda shard: [{"x": torch.ones(2)}] * 3, lanes=2)
    return take(step_loader(stream, 4, seed=0, microbatches=2, pin_memory=True), 1)[0][1]["x"].is_pinned()


@pytest.mark.gpus
def test_batches_are_pinned(ranks):
    assert ranks.run(1, _pinned) == [True]


def test_a_type_variable_within_reach_of_read():
    variable = typing.TypeVar("variable")
    stream = Stream([3], lambda shard: (number for number in range(shard) if variable), lanes=1)
    assert take(step_loader(stream, 3, seed=0, collate_fn=list), 1) == [[0, 1, 2]]
