"""`tuner report` against the real rivals, which need vLLM and Humming."""

import importlib.util
import json
from contextlib import closing

import pytest

from tuner.api.machine import find_machine
from tuner.api.passes import tune_list
from tuner.api.run import Listener, Run, Settings
from tuner.database import Database
from tuner.report.comparison import RIVALS, Comparison, Role
from tuner.report.present.matchup import against_best
from tuner.report.rivals.lineup import rivals_of
from tuner.rules.families import families_named
from tuner.workload import Gemm

pytestmark = pytest.mark.gpu

GEMMS = [
    Gemm(16, 6144, 4096, "bfloat16", b_layout="nk", b_dtype="int4", group_size=128),
    # vLLM ships its tunings for this layer on an H100 and an H200, so Triton compiles only one.
    Gemm(16, 1024, 2048, "bfloat16", b_layout="nk", experts=128, top_k=8, chain=2048, epilogue="swiglu"),
]


def test_every_rival_is_right_and_timed_beside_our_kernel(hopper, jobs, tmp_path):
    if missing := [name for name in ("vllm", "humming", "pynvml") if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    from tuner.api.reporting import Reporter
    from tuner.cli.report_table import print_report
    from tuner.report.rivals.entries import Rivals

    machine, db = find_machine(None), tmp_path / "records.db"
    with Database(db, create=True) as database, closing(Rivals(db)) as rivals:
        tune_list(Run(machine, Settings(families_named(None), trials=2), Listener()), GEMMS, database, jobs)
        reporter = Reporter(database, database.records(), machine.gpu, None, print)
        rows = list(reporter.measure(GEMMS, machine, rivals=rivals))
    print_report(rows)
    for row in rows:
        raced = {role: row.entries[role] for role in (Role.TUNER_BESIDE_RIVALS, *rivals_of(row.gemm))}
        assert {role: each.absent for role, each in raced.items() if not each.timing} == {}
        assert against_best(row).rival in RIVALS and not against_best(row).stand_in
        assert row.status == "measured" and row.entries[Role.TUNER].timing
        assert Comparison.from_json(json.loads(json.dumps(row.to_json()))) == row
