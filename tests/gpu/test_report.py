"""The report against the real cuBLASLt. CUTLASS takes minutes to build, so it is left to `tuner report`."""

import pytest

from tuner.api.machine import find_machine
from tuner.api.run import Listener, Run, Settings
from tuner.database import Database
from tuner.report.comparison import Role
from tuner.rules.families import families_named
from tuner.workload import Gemm

pytestmark = pytest.mark.gpu

GEMMS = [Gemm(200, 216, 72, "bfloat16", out_dtype="float32"), Gemm(64, 128, 256, "int8", b_layout="nk")]


def test_cublaslt_passes_the_gate_and_the_comparison_is_stored(jobs, gpu, tmp_path):
    pytest.importorskip("pynvml")
    from tuner.api.reporting import Reporter

    machine = find_machine(None)
    with Database(tmp_path / "records.db", create=True) as database:
        Run(machine, Settings(families_named(None), trials=2), Listener()).tune(GEMMS, database, jobs)
        reporter = Reporter(database, database.records(), gpu, None, print)
        comparisons = list(reporter.measure(GEMMS, machine))
        assert [reporter.recall(gemm) for gemm in GEMMS] == comparisons
    for comparison in comparisons:
        untimed = {role: entry.absent for role, entry in comparison.entries.items() if entry.timing is None}
        assert untimed == {Role.CUTLASS: "it is not built"}
        assert Role.CONTROL in comparison.entries
