"""ColossalAI's Booster and verl's checkpoint manager continue another trainer's run, and it continues theirs."""

import manager_jobs
import moves
import pytest
import recipes
import small_nets

RECIPE = recipes.Recipe(small_nets.Sizes(), "adamw", "warm-up", "matrices-first", (), False)
LAYOUTS = ["colossal-ddp", "colossal-ddp-sharded", "colossal-zero", "colossal-zero-sharded", "verl"]
# LowLevelZero cannot save shards before its first step.
TEMPLATES = [(name, step) for name in LAYOUTS for step in (0, 1) if (name, step) != ("colossal-zero-sharded", 0)]


@pytest.fixture(scope="module")
def mover(ranks, tmp_path_factory):
    return moves.Mover(ranks, tmp_path_factory, manager_jobs.train, RECIPE)


@pytest.mark.parametrize(("target", "template_step"), TEMPLATES)
def test_to(ckptfs, mover, target, template_step):
    mover.assert_moves(ckptfs, ("dcp", 1), (target, 2), template_step)


@pytest.mark.parametrize("source", LAYOUTS)
def test_from(ckptfs, mover, source):
    mover.assert_moves(ckptfs, (source, 2), ("dcp", 1), 1)
