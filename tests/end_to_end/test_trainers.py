"""The recipes of docs/trainers.md resume exactly within an epoch, with augmentation and dropout."""

import re

import pytest

from ..dt_ckpt.check.forked import check_forked
from ..programs import ROOT, script

pytestmark = [pytest.mark.cpu_only, pytest.mark.optin("libraries")]

START = """
import sys, warnings; warnings.simplefilter("ignore")
import os, random, torch
from torch import nn
out, steps, size = sys.argv[1], 9, int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)

class Augmented(torch.utils.data.Dataset):
    rows = torch.randn(40, 4)
    def __len__(self):
        return 40
    def __getitem__(self, index):
        return {"x": self.rows[index] * random.random() + torch.rand(4)}

dataset = Augmented()
"""
TRAINER = """
class Net(nn.Linear):
    def forward(self, x):
        return {"loss": nn.functional.dropout(super().forward(x)).square().mean()}

model = Net(4, 3)
options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, save_steps=4, use_cpu=True)
options |= dict(learning_rate=0.01, ddp_backend="gloo" if size > 1 else None)
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
    def training_step(self, batch, number):
        return nn.functional.dropout(self.layer(batch["x"])).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

every, options = 4, dict(default_root_dir=out, accelerator="cpu", devices=size, accumulate_grad_batches=2)
"""


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("number", "program"), [(0, TRAINER), (1, LIGHTNING)], ids=["transformers", "lightning"])
def test_a_recipe_is_exact(ranks, monkeypatch, tmp_path, number, program, size):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "0")  # so that Lightning does not start ranks of its own
    recipe = re.findall(r"(?ms)^```py\n(.*?)^```", (ROOT / "docs/trainers.md").read_text())[number]
    assert len(list(filter(None, recipe.splitlines()))) <= 15
    path = script(tmp_path, START + program + recipe, "train.py")
    found, text = check_forked(ranks.over_gloo(), monkeypatch, [path, "{out}"], size)
    assert (found["verdict"], found["resumed_at"]) == ("exact", [4, 8]), text
