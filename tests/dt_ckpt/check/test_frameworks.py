"""Scripts that leave their saving to Accelerate, the Hugging Face Trainer or Lightning."""

import numpy as np
import pytest

from ...programs import script
from .forked import check_forked

pytestmark = pytest.mark.cpu_only

START = """
import sys, warnings; warnings.simplefilter("ignore")
import os, torch
from torch import nn
out, resumes = sys.argv[1], len(sys.argv) > 2
torch.manual_seed(0)
data = torch.randn(24, 4)

class Warmth:
    def __init__(self):
        self.value = 1.0
    def state_dict(self):
        return vars(self)
    def load_state_dict(self, state):
        vars(self).update(state)
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator, warmth = Accelerator(cpu=True), Warmth()
net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
model, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters()))
if IS_RIGHT:
    accelerator.register_for_checkpointing(warmth)
start = max(map(int, os.listdir(out))) if resumes else 0
if resumes:
    accelerator.load_state(f"{out}/{start}")
for step in range(start, 7):
    accelerator.backward(warmth.value * model(data[step] + accelerator.process_index).sum())
    optimizer.step()
    optimizer.zero_grad()
    warmth.value *= 0.9
    if step % 2:
        accelerator.save_state(f"{out}/{step + 1}")
"""
TRAINER = """
import transformers

class Net(nn.Linear):
    def forward(self, x):
        return {"loss": nn.functional.dropout(super().forward(x)).square().mean()}

class Decay(transformers.TrainerCallback):
    def __init__(self):
        self.value = 1.0
    def on_pre_optimizer_step(self, args, state, control, model, **more):
        self.value *= 0.9
        model.weight.grad *= self.value
    def on_save(self, args, state, control, **more):
        torch.save(self.value, f"{out}/checkpoint-{state.global_step}/decay{args.process_index}.pt")
    def on_train_begin(self, args, state, control, **more):
        if IS_RIGHT and state.global_step:
            self.value = torch.load(f"{out}/checkpoint-{state.global_step}/decay{args.process_index}.pt")

arguments = transformers.TrainingArguments(
    out, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=9, save_steps=2, use_cpu=True,
    learning_rate=0.01, ddp_backend="gloo" if os.environ["WORLD_SIZE"] != "1" else None,
)
trainer = transformers.Trainer(Net(4, 3), arguments, train_dataset=[{"x": row} for row in data], callbacks=[Decay()])
trainer.train(resume_from_checkpoint=resumes)
"""
LIGHTNING = """
import lightning

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
        self.value = 1.0
    def training_step(self, batch, number):
        self.value *= 0.9
        return self.value * self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
    def on_save_checkpoint(self, checkpoint):
        checkpoint["value"] = self.value
    def on_load_checkpoint(self, checkpoint):
        self.value = checkpoint["value"] if IS_RIGHT else 1.0

size = int(os.environ["WORLD_SIZE"])
saver = lightning.pytorch.callbacks.ModelCheckpoint(out, save_last=True)
trainer = lightning.Trainer(max_epochs=3, callbacks=[saver], default_root_dir=out, accelerator="cpu", devices=size)
model = Net()
trainer.fit(model, torch.utils.data.DataLoader(data, 4), ckpt_path="last" if resumes else None)
"""
HEAVY = pytest.mark.optin("libraries")


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("source", "name", "fix"),
    [
        pytest.param(ACCELERATE, "warmth.value", "register_for_checkpointing", id="accelerate"),
        pytest.param(TRAINER, "trainer.callback_handler.callbacks[1].value", "on_save", id="trainer", marks=HEAVY),
        pytest.param(LIGHTNING, "model.value", "on_save_checkpoint", id="lightning", marks=HEAVY),
    ],
)
def test_a_right_script_is_exact_and_an_omission_is_named(ranks, monkeypatch, tmp_path, source, name, fix, size):
    if source == ACCELERATE and np.lib.NumpyVersion(np.__version__) < "1.25.0":
        pytest.skip("with this NumPy, Accelerate does not restore the RNG states, which the check rightly reports")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "0")  # so that Lightning does not start ranks of its own

    def check(is_right, **options):
        path = script(tmp_path, (START + source).replace("IS_RIGHT", str(is_right)), "train.py")
        return check_forked(ranks.over_gloo(), monkeypatch, [path, "{out}"], size, resume_with=["resume"], **options)

    found, text = check(True, saves=None if source != ACCELERATE else 2)
    assert (found["verdict"], found["suspects"]) == ("exact", []), text
    found, text = check(False, saves=2)
    first = found["suspects"][0]
    assert (found["verdict"], first["name"]) == ("diverges", name), text
    assert fix in first["fix"]
    assert "=" in (START + source).splitlines()[first["line"] - 1]


STOCK_TRAINER = """
import transformers

class Net(nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}

args = transformers.TrainingArguments(
    out, per_device_train_batch_size=4, num_train_epochs=2, save_steps=3, report_to="none", use_cpu=True
)
transformers.Trainer(Net(4, 4), args, train_dataset=[{"x": x} for x in data]).train(resume_from_checkpoint=resumes)
"""


@HEAVY
def test_a_stock_trainer_is_exact_and_its_epochs_end_where_they_do(ranks, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    path = script(tmp_path, START + STOCK_TRAINER, "train.py")
    found, text = check_forked(ranks.over_gloo(), monkeypatch, [path, "{out}"], resume_with=["resume"])
    assert (found["verdict"], found["left_out"]) == ("exact", []), text
    assert "steps 3, 6 (the end of an epoch) and 9." in text
