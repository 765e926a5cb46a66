"""The checksum that all packages compare tensors by."""

import zlib

import pytest
import torch

from dt_dist._core.tensor_checksum import checksum, weighted_sums


def on_a_device(tensors):
    return tuple(int(total) for tensor in tensors for total in weighted_sums(tensor.contiguous()))


@pytest.mark.parametrize("digest", [checksum, on_a_device])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
def test_it_depends_on_each_value_its_sign_and_its_place(digest, dtype):
    w = (torch.randn(1101, 1101, generator=torch.Generator().manual_seed(0)) * 30).to(dtype)
    last_changed, some_negated = w.clone(), w.clone()
    last_changed[-1, -1] += 1
    some_negated.view(-1)[1:5:2] *= -1
    variants = [w, -w, w.T, w.flip(0), last_changed, some_negated]
    assert len({digest([each]) for each in variants}) == len(variants)
    assert digest([w, -w]) != digest([-w, w])


@pytest.mark.parametrize("digest", [checksum, on_a_device])
def test_equal_values_in_other_memory(digest):
    w = torch.arange(13, dtype=torch.bfloat16)
    assert digest([w[1:]]) == digest([w[1:].clone()])
    assert digest([w[::2]]) == digest([w[::2].clone()])


def test_on_the_cpu_it_is_the_crc_of_the_bytes():
    z = torch.tensor([1 + 2j, 3j])
    assert checksum([z.conj(), torch.empty(0), torch.tensor(True)]) == zlib.crc32(z.numpy().conj().tobytes() + b"\1")


def test_a_tensor_whose_memory_was_freed_is_refused():
    tensor = torch.ones(4)
    checksum([tensor])
    tensor.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory"):
        checksum([tensor])
