"""Lightning continues the runs of other trainers, and they continue its runs."""

import lightning_jobs
import moves
import pytest
import recipes
import small_nets
import torch
from recipes import SAVED_STEP

RECIPE = recipes.Recipe(small_nets.Sizes(), "adamw", "warm-up", "matrices-first", (), False)


@pytest.fixture(scope="module")
def mover(ranks, tmp_path_factory):
    return moves.Mover(ranks, tmp_path_factory, lightning_jobs.train, RECIPE)


@pytest.mark.parametrize("template_step", [0, 1])
@pytest.mark.parametrize("source", ["dcp", "zero2"])
def test_to_lightning(ckptfs, mover, source, template_step):
    saved = torch.load(mover.assert_moves(ckptfs, (source, 2), ("lightning", 1), template_step))
    assert saved["global_step"] == SAVED_STEP
    assert not any(state.get("best_model_path") for state in saved["callbacks"].values())


@pytest.mark.parametrize("template_step", [0, 1])
@pytest.mark.parametrize("target", ["dcp", "zero3", "one-file"])
def test_from_lightning(ckptfs, mover, target, template_step):
    mover.assert_moves(ckptfs, ("lightning", 1), (target, 2), template_step)


@pytest.mark.parametrize("template_step", [0, 1])
def test_between_lightnings(ckptfs, mover, template_step):
    saved = torch.load(mover.assert_moves(ckptfs, ("lightning", 1), ("lightning", 2), template_step))
    source = torch.load(mover.save(("lightning", 1), SAVED_STEP))
    assert (saved["loops"], saved["callbacks"]) == (source["loops"], source["callbacks"])
