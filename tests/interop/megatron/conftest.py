"""This suite uses the ranks and the Trainer's jobs of the suite `convert`."""

import os
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "convert"))


@pytest.fixture(scope="session")
def ranks():
    import forked_ranks
    import lasting_ranks

    # The server that forks the ranks finds its imports only through the environment.
    os.environ["PYTHONPATH"] += f":{HERE}:{HERE.parent / 'convert'}"
    forked_ranks.SLOW_IMPORTS += ["megatron_jobs", "torchtitan_jobs"]
    pool = lasting_ranks.Ranks()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def runs(ranks, tmp_path_factory):
    import three_trainers

    return three_trainers.Runs(ranks, tmp_path_factory)
