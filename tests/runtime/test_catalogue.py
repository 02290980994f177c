from dataclasses import replace

import pytest

from tests.support.schedules import mma, wgmma
from tuner.database import Environment, Record, Status
from tuner.errors import MissingRecordError
from tuner.hardware import H100, H200
from tuner.plan import Kernel, Plan
from tuner.runtime.catalogue import Catalogue
from tuner.workload import Gemm

GEMM = Gemm(64, 64, 64, "bfloat16")
SLOW = Record(GEMM, H100, mma(), Environment("", 1, 1, ""), Status.MEASURED, Kernel(b"", Plan(())), 5.0)
FAST = replace(SLOW, schedule=wgmma(64, 64, 64, 2), time_us=3.0)
PREDICTED = replace(FAST, status=Status.PREDICTED, time_us=None)


def choose(records, allow_predicted=False):
    return Catalogue(records, "my records.db", allow_predicted).choose([GEMM], H100)


def test_the_fastest_measured_record_of_this_card_is_served():
    assert choose([PREDICTED, SLOW, FAST, replace(FAST, gpu=H200, time_us=1.0)], allow_predicted=True) == FAST


def test_a_predicted_record_is_served_only_when_asked_for():
    assert choose([PREDICTED], allow_predicted=True) == PREDICTED
    command = "tune-gemm 64x64x64 --dtype bfloat16 --db 'my records.db'"
    with pytest.raises(MissingRecordError, match=f"allow_predicted=True.*{command}"):
        choose([PREDICTED])


def test_another_card_of_the_architecture_serves_with_one_warning():
    catalogue = Catalogue([FAST], "records.db", allow_predicted=False)
    with pytest.warns(UserWarning, match="tuned for NVIDIA H100") as warned:
        assert catalogue.choose([GEMM], H200) == catalogue.choose([GEMM], H200) == FAST
    assert len(warned) == 1
