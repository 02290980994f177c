import pytest

from tests.runtime.conftest import on_the_host  # noqa: F401
from tuner.report.rivals import race


@pytest.fixture
def brief(on_the_host, monkeypatch):  # noqa: F811
    monkeypatch.setattr(race, "GRAPH_US", 10)
    monkeypatch.setattr(race, "SHORT_TURNS_S", 0)
