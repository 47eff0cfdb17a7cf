"""After each edit, the Trainer resumes from `convert`'s output as if the same had been done to its live objects."""

import functools
import shlex

import edit_jobs
import outcomes
import pytest
import torch
import trainer_jobs
from trainer_jobs import SAVED_STEP, Job

TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
EMBED, FROZEN = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"
MLPS = "--resize *.gate_proj.weight:0={0} --resize *.up_proj.weight:0={0} --resize *.down_proj.weight:1={0}"
SEVERAL = f"--resize {EMBED}:0=45 --drop-layer 1 --lr-scale 0.25 --copy-layer 0:1 --copy-layer 2:1"

# The options of ckptfs edit, the same on live objects, and what the model's config has.
EDITS = {
    "resize-tied": (f"--resize {EMBED}:0=45", edit_jobs.grow_vocabulary, TIED),
    "resize-untied": (f"--resize {EMBED}:0=45 --resize lm_head.weight:0=45", edit_jobs.grow_vocabulary, {}),
    "resize-wider": (MLPS.format(40), functools.partial(edit_jobs.resize_mlps, size=40), {}),
    "resize-narrower": (MLPS.format(20), functools.partial(edit_jobs.resize_mlps, size=20), {}),
    "reset-state": ("--reset-state model.layers.1.*", edit_jobs.reset_states, {}),
    "drop": ("--drop *.bias --set config.json/attention_bias=false.json", edit_jobs.drop_biases, BIASED),
    "drop-states": (f"--drop optim/{FROZEN}", edit_jobs.freeze, {}),
    "tie": (f"--tie lm_head.weight={EMBED}", edit_jobs.tie_head, {}),
    "tie-reversed": (f"--tie {EMBED}=lm_head.weight", edit_jobs.tie_embeddings, {}),
    "drop-layer": ("--drop-layer 1", edit_jobs.drop_layer, TIED),
    "copy-layer": ("--copy-layer 2:0 --copy-layer 1:4", edit_jobs.copy_layers, {}),
    "set": (f"--set {EMBED}=table.pt --set optim/model.norm.weight/exp_avg=row.pt", edit_jobs.set_values, TIED),
    "set-new": ("--drop *lm_head.weight --set model/lm_head.weight=table.pt", edit_jobs.add_head, TIED),
    "lr-scale": ("--lr-scale 0.25", edit_jobs.scale_rate, {}),
    "several": (SEVERAL, edit_jobs.several, TIED),
}


@pytest.fixture(scope="session")
def source(ranks, tmp_path_factory):
    """A function from a kind and the config's options to a checkpoint and a folder with its config.json."""

    @functools.cache
    def checkpoint(kind, **options):
        folder = tmp_path_factory.mktemp(f"edit-{kind}-")
        job = Job(kind, stop=SAVED_STEP, save_in=folder)
        ranks.call(1 if kind == "plain" else 2, trainer_jobs.train, job, functools.partial(edit_jobs.model, **options))
        edit_jobs.model(0, **options).config.save_pretrained(folder / "assets")
        return folder / f"checkpoint-{SAVED_STEP}", folder / "assets"

    return checkpoint


@pytest.fixture(scope="session")
def truth(ranks):
    return functools.cache(lambda name: ranks.call(1, edit_jobs.train_with, *EDITS[name][1:]))


@pytest.fixture
def edited(ckptfs, source, tmp_path, monkeypatch):
    """A function from a kind and the name of an edit to the edited checkpoint."""
    monkeypatch.chdir(tmp_path)
    torch.save(edit_jobs.values(37, 24), "table.pt")
    torch.save(edit_jobs.values(24), "row.pt")
    (tmp_path / "false.json").write_text("false")

    def edit(kind, name):
        checkpoint, assets = source(kind, **EDITS[name][2])
        words = shlex.split(EDITS[name][0])
        if name == "set-new" and kind == "plain":  # Its files have the tie under one name only.
            words = words[2:]
        ckptfs.run("edit", checkpoint, "--hf-assets", assets, *words)
        return checkpoint

    return edit


def resume(ranks, kind, checkpoint, config, frozen=None):
    make_model = functools.partial(edit_jobs.model_of, config, frozen=frozen)
    return ranks.call(1 if kind == "plain" else 2, trainer_jobs.train, Job(kind, 2, resume=checkpoint), make_model)


@pytest.mark.parametrize("kind", ["plain", "fsdp", "zero3"])
@pytest.mark.parametrize("name", EDITS)
def test_to_trainer(ckptfs, ranks, truth, edited, tmp_path, name, kind):
    out = tmp_path / "out"
    ckptfs.run("convert", edited(kind, name), out, "--to", "trainer")
    outcome = resume(ranks, "plain", out, out, FROZEN if name == "drop-states" else None)
    outcomes.assert_continues(outcome, truth(name), SAVED_STEP)


@pytest.mark.parametrize(("kind", "target"), [("plain", "zero2"), ("zero3", "fsdp"), ("fsdp", "plain")])
def test_like(ckptfs, ranks, truth, edited, tmp_path, kind, target):
    checkpoint, config = edited(kind, "several"), tmp_path / "config"
    ckptfs.run("export", checkpoint, "export/hf", config)
    job = Job(target, 1, stop=1, save_in=tmp_path / "template")
    ranks.call(2, trainer_jobs.train, job, functools.partial(edit_jobs.model_of, config))
    ckptfs.run("convert", checkpoint, tmp_path / "out", "--like", job.save_in / "checkpoint-1")
    outcomes.assert_continues(resume(ranks, target, tmp_path / "out", config), truth("several"), SAVED_STEP)


def test_own_layout_from_a_mount(ckptfs, ranks, truth, edited):
    tree = ckptfs.mount(edited("fsdp", "several"))
    outcomes.assert_continues(
        resume(ranks, "fsdp", tree / "export/dcp", tree / "export/hf"), truth("several"), SAVED_STEP
    )


def test_rename(ckptfs, ranks, tmp_path):
    ranks.call(2, trainer_jobs.train, Job("zero2", stop=SAVED_STEP, save_in=tmp_path), edit_jobs.Wrapped)
    checkpoint, out, assets = tmp_path / f"checkpoint-{SAVED_STEP}", tmp_path / "out", tmp_path / "assets"
    edit_jobs.model(0).config.save_pretrained(assets)
    ckptfs.run("edit", checkpoint, "--rename", "backbone.:")
    ckptfs.run("convert", checkpoint, out, "--to", "trainer", "--hf-assets", assets)
    outcomes.assert_continues(
        resume(ranks, "plain", out, out), ranks.call(1, edit_jobs.train_with, None, {}), SAVED_STEP
    )


@pytest.mark.parametrize("name", ["reset-state", "drop-states", "lr-scale"])
def test_control_an_edit_that_keeps_all_shapes_shows(ranks, truth, name):
    unedited = ranks.call(1, edit_jobs.train_with, None, {})
    assert outcomes.loss_error(unedited, truth(name)) > 3 * outcomes.TOLERANCE
