import json
import pickle
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing._internal.two_tensor import TwoTensor

import dt_ckpt
from dt_ckpt._commands.cli import main

WEIGHTS = {"a": torch.ones(2), "b": torch.zeros(3)}


@pytest.fixture
def call(capsys):
    return lambda *words: (main([str(word) for word in words]), "".join(capsys.readouterr()))


def write_model(folder, name, sharded):
    write = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
    folder.mkdir()
    torch.save({}, folder / "rng_state_1.pth")
    if not sharded:
        write(WEIGHTS, folder / name)
        return
    names = {key: name.replace(".", f"-0000{number}-of-00002.") for number, key in enumerate(WEIGHTS, 1)}
    for key, shard in names.items():
        write({key: WEIGHTS[key]}, folder / shard)
    if sharded != "with no index":
        (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": names}))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "diffusion_pytorch_model.safetensors"])
@pytest.mark.parametrize("sharded", [False, True, "with no index"])
def test_a_model_folder(tmp_path, call, name, sharded):
    folder = tmp_path / "checkpoint-500"
    write_model(folder, name, sharded)
    assert dt_ckpt.load(folder).keys() == WEIGHTS.keys()
    assert dt_ckpt.verify(folder) == name.endswith(".bin")
    assert dt_ckpt.latest(folder) is None
    assert call("show", folder) == call("show", tmp_path) == (0, "a: float32[2]\nb: float32[3]\n")
    assert call("export", folder, tmp_path / "out.safetensors")[0] == 0
    assert call("diff", folder, tmp_path / "out.safetensors") == (0, "identical\n")
    assert call("verify", folder)[0] == 0
    if sharded:
        [first] = folder.glob("*00001-of*")
        first.unlink()
        for words in (["verify"], ["show"], ["diff", folder], ["export"]):
            status, output = call(*words, folder, *([tmp_path / "2.safetensors"] if "export" in words else []))
            assert status == 1
            assert f"it lacks {first.name}" in output


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [({"c": "model-00001-of-00002.safetensors"}, "lacks c"), ({"a": "../x"}, "not a file in"), ([], "is damaged")],
)
def test_an_index_that_is_wrong(tmp_path, weight_map, message):
    write_model(tmp_path / "m", "model.safetensors", True)
    (tmp_path / "m/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(dt_ckpt.CorruptCheckpointError, match=message):
        dt_ckpt.load(tmp_path / "m")


def _folder_with(name):
    return lambda path: (path.mkdir(), (path / name).touch())


def _through_a_file(write):
    def make(path):
        with open(path, "wb") as file:
            write(file)

    return make


FOREIGN = {
    "numpy.load": _through_a_file(lambda file: np.savez(file, w=np.ones(1))),
    "a NumPy array": _through_a_file(lambda file: np.save(file, np.ones(1))),
    "pickle.load": lambda path: path.write_bytes(pickle.dumps({"w": np.ones(1)})),
    "flax.serialization": lambda path: path.write_bytes(b"\x81\xa6params\x80"),
    "Orbax": _folder_with("_CHECKPOINT_METADATA"),
    "dcp.load": _folder_with(".metadata"),
}


@pytest.mark.parametrize("advice", FOREIGN)
def test_another_format_is_named_and_not_called_damaged(tmp_path, call, advice):
    FOREIGN[advice](tmp_path / "w")
    for command in ("show", "verify"):
        status, output = call(command, tmp_path / "w")
        assert (status, advice in output) == (1, True)
        assert "damaged" not in output.replace(str(tmp_path), "")
        assert "--trust" not in output


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_another_pickle_protocol(tmp_path):
    torch.save(WEIGHTS, tmp_path / "w", pickle_protocol=4)
    with pytest.raises(pickle.UnpicklingError, match="protocol 2, and it uses more.*trust=True"):
        dt_ckpt.load(tmp_path / "w")
    assert dt_ckpt.load(tmp_path / "w", trust=True).keys() == WEIGHTS.keys()


@pytest.mark.parametrize("write", [torch.save, safetensors.torch.save_file])
def test_a_gpus_number_with_no_gpu(tmp_path, write):
    write(WEIGHTS, tmp_path / "w")
    with pytest.raises(RuntimeError, match="map_location=.*'cpu'") as caught:
        dt_ckpt.load(tmp_path / "w", map_location=0)
    assert "trust" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "w")
    with pytest.raises(RuntimeError, match="is a TorchScript program.*torch.jit.load"):
        dt_ckpt.load(tmp_path / "w")


def _save_a_dict_of(module, path, monkeypatch):
    kind = type("AttributeDict", (dict,), {"__module__": module})
    with monkeypatch.context() as installed:
        installed.setitem(sys.modules, module.partition(".")[0], types.ModuleType("top"))
        installed.setitem(sys.modules, module, types.SimpleNamespace(AttributeDict=kind))
        torch.save({"hyper_parameters": kind(lr=0.5)}, path)


def test_lightnings_hyperparameters_load_as_a_dict(tmp_path, monkeypatch):
    _save_a_dict_of("lightning.fabric.utilities.data", tmp_path / "w", monkeypatch)
    assert dt_ckpt.load(tmp_path / "w") == {"hyper_parameters": {"lr": 0.5}}


def test_trust_alone_is_not_advised_for_a_class_that_is_not_installed(tmp_path, monkeypatch):
    _save_a_dict_of("absent_package.core", tmp_path / "w", monkeypatch)
    with pytest.raises(pickle.UnpicklingError, match="absent_package.core.AttributeDict, which is not installed"):
        dt_ckpt.load(tmp_path / "w")


def test_tensors_that_are_made_of_others(tmp_path, call):
    for name, scale in (("a", 1.0), ("b", 3.0)):
        torch.save({"w": TwoTensor(torch.ones(2), torch.full((2,), scale))}, tmp_path / name)
    assert call("diff", "--trust", tmp_path / "a", tmp_path / "a") == (0, "identical\n")
    assert "w.b: 2 of 2 values differ, by at most 2" in call("diff", "--trust", tmp_path / "a", tmp_path / "b")[1]
    assert "made of several tensors" in call("export", "--trust", tmp_path / "a", tmp_path / "w.safetensors")[1]


class Wrapper:
    def __init__(self):
        self.itself, self.parts = self, [torch.rand(2000)]

    def __repr__(self):
        return "a wrapper"


@pytest.mark.parametrize("build", [lambda: torch.nn.Linear(2, 2), Wrapper])
def test_diff_looks_into_whole_objects(tmp_path, call, build):
    for name in "ab":
        torch.save(build(), tmp_path / name)
    assert call("diff", "--trust", tmp_path / "a", tmp_path / "a") == (0, "identical\n")
    assert "values differ, by at most" in call("diff", "--trust", tmp_path / "a", tmp_path / "b")[1]
