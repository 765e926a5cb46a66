"""A checkpoint that no save has written gives a restore or a clear error, and reaches nothing outside the state."""

import pytest
import torch
from torch import nn

import dt_ckpt

from .test_kinds import resume, save


def test_a_file_cannot_have_dt_call_what_it_names(tmp_path):
    (precious := tmp_path / "precious").write_text("kept")
    save(tmp_path, {"model": nn.Linear(1, 1)})
    content = torch.load(path := dt_ckpt.latest(tmp_path).path, weights_only=True)
    attributes, records = content["__dt__"]["attributes"], content["__dt__"]["layout"]["records"]
    names = ("state", "model", "__attributes__", "_non_persistent_buffers_set")
    attributes[names] = {"add": {"_mode": "w", "_bufsize": -1, "_encoding": None, "_errors": None}}
    attributes[(*names[:-1], str(precious))] = None
    records[names] = {"kind": "object", "class_name": "argparse:Namespace"}
    records[(*names, "add")] = {"kind": "object", "class_name": "argparse:FileType"}
    records[names[:2]]["changes"] = {"unsaved_buffers": [str(precious)]}
    torch.save(content, path)
    with pytest.raises(ValueError, match="Cannot resume from"):
        resume(tmp_path, {"model": nn.Linear(1, 1)})
    assert precious.read_text() == "kept"
