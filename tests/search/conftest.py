import pytest

from tuner.search.space import Space

SEEDS = {}


@pytest.fixture(autouse=True)
def seeds_listed_once(monkeypatch):
    """These tests search the same few workloads, and listing the seeds is half of a short search's time."""
    listed = Space.seeds

    def seeds(space):
        key = space.gemm, space.gpu, *space.families.values(), *space.constraint.as_dict().items()
        if key not in SEEDS:
            SEEDS[key] = list(listed(space))
        return iter(SEEDS[key])

    monkeypatch.setattr(Space, "seeds", seeds)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "records.db"
