import contextlib
import os

import pytest

import dt_ckpt


def make(folder, *names):
    for name in names:
        (folder / name).mkdir() if name.endswith("/") else (folder / name).touch()


@pytest.mark.parametrize(
    "form",
    [
        *(
            "{:07}.pt",
            "model_{}.pt",
            "iter-{:07}.pt",
            "net_iter{}.pth",
            "checkpoint-{}/",
            "resnet50_{}.pt",
            "ckpt.{}.PT",
        ),
        *("epoch={0}-step={0}.ckpt", "step={0}-val_loss=0.{0}.ckpt", "model{:09}.pth.tar", "{}/", "w-{}.safetensors"),
    ],
)
def test_usual_names(tmp_path, form):
    make(tmp_path, form.format(99), form.format(100), "best.pt", "ckpt_111.pt.tmp", "rank0.log", "version_3/", "._7.pt")
    assert dt_ckpt.latest(tmp_path) == (100, tmp_path / form.format(100))


def test_by_number_not_by_text_or_time(tmp_path):
    for step in range(400, 1001, 100):
        make(tmp_path, f"m_{step}.pt")
        os.utime(tmp_path / f"m_{step}.pt", (2000 - step, 2000 - step))
    (tmp_path / "m_2000.pt").symlink_to("nowhere")
    assert [found.step for found in dt_ckpt.list_checkpoints(str(tmp_path), min_step=800, max_step=1000)] == [
        800,
        900,
        1000,
    ]
    assert dt_ckpt.latest(tmp_path).step == 1000
    assert dt_ckpt.latest(tmp_path / "absent") is None


def test_two_series_need_a_pattern(tmp_path):
    make(
        tmp_path,
        "model_1.pt",
        "model_2.pt",
        "model_3.pt.tmp",
        "ema_3.pt",
        "12_G_v2.weights",
        "112_G_v2.weights",
        "7.pkl",
    )
    with pytest.raises(ValueError, match=r"ema_3.pt, model_\d.pt.*pattern="):
        dt_ckpt.latest(tmp_path)
    for pattern, step in [("model_*", 2), ("ema_{step}.pt", 3), ("*{step}_G_*", 112), ("*.pkl", 7)]:
        assert dt_ckpt.latest(tmp_path, pattern).step == step


def test_a_file_that_vanishes_while_listing(tmp_path, monkeypatch):
    make(tmp_path, "1.pt", "gone")
    (tmp_path / "2.pt").symlink_to("gone")
    entries = list(os.scandir(tmp_path))
    (tmp_path / "gone").unlink()
    monkeypatch.setattr(os, "scandir", lambda _: contextlib.nullcontext(entries))
    assert dt_ckpt.latest(tmp_path).step == 1


def test_numbers_that_are_not_steps(tmp_path):
    make(tmp_path, "epoch_3_loss_12.pt", "epoch_9_loss_4.pt", "last-v1.ckpt")
    assert dt_ckpt.latest(tmp_path).step == 9
    make(tmp_path, "run_epoch_0_step_900.pt", "run_epoch_1_step_100.pt")
    with pytest.raises(ValueError, match="start again with each epoch"):
        dt_ckpt.latest(tmp_path, "run_*")
    assert dt_ckpt.latest(tmp_path, "run_epoch_{step}_*").step == 1


ASK = "an error that asks for pattern"
# The names in a folder, and the step. `{}` stands for 9 and for 12.
TOOLS = {
    "Lightning": ("epoch=1-step={}.ckpt last.ckpt last-v1.ckpt", 12),
    "Lightning, a second time": ("epoch=1-step={}-v1.ckpt", 12),
    "Lightning with scores": ("epoch={0}-val_loss=0.{0}-other_metric=-1.{0}.ckpt", 12),
    "Lightning without =": ("sample-mnist-epoch{0:02}-val_loss0.{0}.ckpt", 12),
    "Lightning on SLURM": ("hpc_ckpt_{}.ckpt", 12),
    "Ignite": ("checkpoint_{}.pt best_model_20_accuracy=0.7800.pt", 12),
    "Ignite's best": ("best_model_{0}_accuracy=0.{0}00.pt", 12),
    "Ignite with other scores": ("best_checkpoint_{0}_val_top1=-0.{0}.pt", 12),
    "Ignite with an unnamed score": ("model_{0}_0.{0}.pt", 12),
    "Ignite with a whole score": ("model_{0}_score=7{0}.pt", 12),
    "Ignite with no step": ("best_model_0.{}00.pt", ASK),
    "timm": ("checkpoint-{}.pth.tar last.pth.tar model_best.pth.tar recovery-13-1200.pth.tar", 12),
    "timm's recovery": ("recovery-3-{}00.pth.tar", ASK),
    "MMEngine": ("epoch_{}.pth last_checkpoint 20240131_235959/", 12),
    "MMEngine by iterations": ("iter_{}.pth", 12),
    "MMEngine with its best": ("epoch_{}.pth best_coco_bbox_mAP_epoch_9.pth", ASK),
    "MMEngine's zoo": ("faster_rcnn_r50_fpn_1x_coco_20200130-04718118.pth", ASK),
    "Hugging Face": ("checkpoint-{}/ tmp-checkpoint-15/ runs/ model-00001-of-00002.safetensors", 12),
    "Hugging Face's shards": ("model-{:05}-of-00012.safetensors rng_state_1.pth", None),
    "Accelerate": ("checkpoint_{}/", 12),
    "fairseq": ("checkpoint{}.pt checkpoint_best.pt checkpoint_last.pt checkpoint.best_bleu_27.50.pt", 12),
    "fairseq by updates": ("checkpoint_3_{}.pt", 12),
    "fairseq by both": ("checkpoint2.pt checkpoint_3_{}.pt", ASK),
    "Detectron2": ("model_{:07}.pth model_final.pth last_checkpoint", 12),
    "Detectron2's zoo": ("model_final_280758.pth model_final_f10217.pkl", ASK),
    "Keras": ("model.{0:02}-0.{0}.keras", ASK),
    "Keras's weights": ("cp-{:04}.weights.h5", ASK),
    "TensorFlow": ("ckpt-{}.index", ASK),
    "a date and a time": ("epoch_{0}_20240131_2359{0:02}.pth", 12),
    "a date after a labelled step": ("iter_{0}_2024-01-{0:02}.pth", 12),
    "a Unix time": ("model_{0}_17067455{0:02}.pt", 12),
    "only a date": ("model_202401{:02}.pt", ASK),
    "two runs by date": ("202401{0:02}_step{0}.pt", ASK),
    "a day's folder": ("202401{:02}/", None),
    "a hash": ("model_{0}-5c106c{0:02}.pth", 12),
    "only a hash": ("vgg-f37072fd.pth resnet-fbbc3341.pth", None),
    "a step that is nearly a date": ("ppo_20000000.pt ppo_20480512.pt", 20480512),
    "a step that may be a date": ("ppo_20000000.pt ppo_20240512.pt", ASK),
    "a later one with a suffix": ("model_{}.pt model_13_final.pt", ASK),
    "an earlier one with a suffix": ("model_{}.pt model_10_best.pt", 12),
    "a later one with a score": ("model_{}.pt model_13_accuracy=0.9.pt", ASK),
    "no hash": ("ckpt_e{:07}.pt", 12),
    "thousands": ("ckpt_{}k.pt", ASK),
    "Stable-Baselines3": ("rl_model_{}000_steps.zip", ASK),
    "a rank": ("model_{}_rank7.pt", 12),
    "several ranks": ("model_5_rank{}.pt", ASK),
    "the number first": ("{}_net_G.pth", ASK),
    "other numbered files": ("results_{}.pkl vit_b16_best.pt", None),
    "a long name": ("a" * 200 + "_x.pt", None),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_other_tools_names(tmp_path, tool):
    forms, expected = TOOLS[tool]
    make(tmp_path, *{form.format(step) for form in forms.split() for step in (9, 12)})
    if expected == ASK:
        with pytest.raises(ValueError, match="pattern="):
            dt_ckpt.latest(tmp_path)
    else:
        assert getattr(dt_ckpt.latest(tmp_path), "step", None) == expected


@pytest.mark.parametrize(
    ("name", "pattern"), [("model.12-0.35.keras", "*.keras"), ("cp-0012.weights.h5", "cp-*"), ("12_G.pth", "{step}_*")]
)
def test_a_pattern_settles_it(tmp_path, name, pattern):
    make(tmp_path, name)
    assert dt_ckpt.latest(tmp_path, pattern).step == 12


@pytest.mark.parametrize("pattern", ["m_*", "m_{step}*", "m_{step}.*"])
def test_a_pattern_leaves_out_what_is_still_being_written(tmp_path, pattern):
    make(tmp_path, "m_1.pt", "m_2.pt.tmp", "m_3.pt.part")
    assert dt_ckpt.latest(tmp_path, pattern).step == 1


def test_a_folder_of_samples_is_no_checkpoint(tmp_path):
    make(
        tmp_path, "step-00000005.pt", "step-00000009/", "step-00000009/0.png", "iter_7/", "iter_7/a/", "iter_7/a/1.JPG"
    )
    assert dt_ckpt.latest(tmp_path).step == 5
