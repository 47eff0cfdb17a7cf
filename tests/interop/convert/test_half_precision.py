"""DeepSpeed's own loader continues a bf16 or fp16 run of another stage and world size as if it had never stopped."""

import dataclasses

import half_jobs
import moves
import pytest
import recipes
import small_nets

# It has a tie, a frozen parameter, a buffer and a frozen layer.
RECIPE = recipes.Recipe(small_nets.Sizes(), "adamw", "warm-up", "matrices-first", ("blocks.0.up.",), False)
# Its second group has one element, so all ranks but the first hold only padding.
TINY_GROUP = dataclasses.replace(
    RECIPE, frozen=("blocks.0.", "blocks.1.norm.", "blocks.1.up.b", "blocks.1.down.b", "head.b")
)

BF16 = [name for name in half_jobs.LAYOUTS if not name.startswith("fp16")]
PAIRS = [*zip(BF16, BF16[2:] + BF16[:2], strict=True), ("fp16-zero2", "fp16-zero3"), ("fp16-zero3", "fp16-zero2")]


@pytest.fixture(scope="module")
def mover(ranks, tmp_path_factory):
    return moves.Mover(ranks, tmp_path_factory, half_jobs.train, RECIPE)


@pytest.fixture(scope="module")
def tiny_mover(ranks, tmp_path_factory):
    return moves.Mover(ranks, tmp_path_factory, half_jobs.train, TINY_GROUP)


@pytest.mark.parametrize("template_step", [0, 1])
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_like(ckptfs, mover, source, target, template_step):
    mover.assert_moves(ckptfs, (source, 2), (target, 4), template_step)


@pytest.mark.parametrize("template_step", [0, 1])
@pytest.mark.parametrize("target", ["zero2", "zero3", "bf16-optimizer", "aligned"])
def test_a_partition_of_padding(ckptfs, tiny_mover, target, template_step):
    tiny_mover.assert_moves(ckptfs, ("zero1", 2), (target, 4), template_step)
