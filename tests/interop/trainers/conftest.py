"""This suite uses the ranks, recipes and plain loops of the suite `convert`."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "convert"))


@pytest.fixture(scope="session")
def ranks():
    import lasting_ranks

    pool = lasting_ranks.Ranks()
    yield pool
    pool.close()
