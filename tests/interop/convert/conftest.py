import lasting_ranks
import pytest


@pytest.fixture(scope="session")
def ranks():
    pool = lasting_ranks.Ranks()
    yield pool
    pool.close()
