"""Cards that no other test shares, and a bench that tells which it is on."""

import uuid

import pytest

from tests.measure.served import FakeBench
from tuner.measure import turns
from tuner.runtime import devices

BENCH = "tests.jobs.made_up:TellingBench"


class TellingBench(FakeBench):
    def ten_and_ordinal(self):
        return 10.0 + self.ordinal


@pytest.fixture(autouse=True)
def uuids(monkeypatch):
    made = [f"GPU-{uuid.uuid4()}" for _ in range(4)]
    monkeypatch.setattr(devices, "uuid_at", made.__getitem__)
    monkeypatch.setattr(turns, "other_programs", lambda *_: 0)
    return made
