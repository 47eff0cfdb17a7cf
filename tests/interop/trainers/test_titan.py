"""torchtitan's checkpoint manager continues a run that was converted for another world size."""

import moves
import outcomes
import pytest
import titan_jobs
from recipes import SAVED_STEP


@pytest.fixture(scope="module")
def mover(ranks, tmp_path_factory):
    return moves.Mover(ranks, tmp_path_factory, titan_jobs.train, recipe=None)


@pytest.mark.parametrize("template_step", [0, 1])
def test_like(ckptfs, mover, template_step):
    source, target = ("titan", 1), ("titan", 2)
    out = mover.convert(ckptfs, source, target, template_step)
    out = out.rename(out.with_name(f"step-{SAVED_STEP}"))
    # torchtitan's scheduler takes the peak rate from the job's config, so the job that resumes has the run's own.
    outcomes.assert_continues(mover.run(target, resume=out, seed=2), mover.truth(source), SAVED_STEP)
