"""Rivals in `tuner report`, from its command line to the race, which runs on the CPU in this process."""

import csv
import io
import json
import shlex
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from tests.report.made_up import comparison, entry, page_data
from tests.report.rivals.fakes import BLOCKS, FLOAT8, INT4, LAYER, PLAIN, Host, exact
from tests.runtime.host_kernel import serving
from tests.support.fake_jobs import MACHINE
from tuner.api import machine, reporting
from tuner.cli.report import report
from tuner.database import Database
from tuner.errors import InputError
from tuner.report import routing
from tuner.report.comparison import Comparison, Entry, Role
from tuner.report.present.matchup import against_best
from tuner.report.present.page import render_page
from tuner.report.rivals import cuda, entries, layer, linear, lineup, race, racer, runner
from tuner.report.rivals.result import Result

pytest.importorskip("jinja2")


class InProcess:
    def __init__(self, target, *arguments):
        self.runner = runner.RaceRunner(*arguments)

    def call(self, method, *arguments, timeout_s):
        InProcess.calls += 1
        return getattr(self.runner, method)(*arguments)

    def replace(self):
        pass


def wrong(result):
    return 2 * result


@pytest.fixture
def reported(brief, monkeypatch, tmp_path):
    """Ours takes 10 µs beside a stand-in of 5 µs, and 20 µs in a race."""

    def measured(self, measurer, gemm, *_):
        made = comparison(tuner=10, cublaslt_default=entry(5, stand_in="with bfloat16 weights"))
        return replace(made, gemm=gemm)

    def reported(gemm, *words, ours=None, lacking=(), **calls):
        kind = layer if gemm.experts else linear
        for name, call in {**calls, "ours": lambda _, *given: (ours or exact(20))(*given)}.items():
            monkeypatch.setattr(kind, name, call)
        monkeypatch.setattr(runner, "load", lambda _: serving(gemm))
        monkeypatch.setattr(entries.Rivals, "_is_installed", lambda _, name: name not in lacking)
        arguments = [*shlex.split(gemm.arguments), "--db", str(db), "--no-cutlass", *map(str, words)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    with Database(db := tmp_path / "records.db", create=True):
        (app := typer.Typer()).command()(report)
    worker = SimpleNamespace(call=lambda *_, **__: {})
    monkeypatch.setattr(machine, "find_machine", lambda _: MACHINE)
    monkeypatch.setattr(reporting, "DeviceLock", lambda *_: SimpleNamespace(turn=nullcontext))
    monkeypatch.setattr(reporting.Reporter, "_runner", lambda _: nullcontext(worker))
    monkeypatch.setattr(reporting.Reporter, "_record", lambda *_: None)
    monkeypatch.setattr(reporting.Reporter, "_measure", measured)
    monkeypatch.setattr(routing.Routing, "remarked", lambda _, rows: rows)
    monkeypatch.setattr(runner, "_VARIABLES", {})
    monkeypatch.setattr(racer, "Worker", InProcess)
    monkeypatch.setattr(InProcess, "calls", 0, raising=False)
    monkeypatch.setattr(cuda, "Cuda", Host)
    return reported


def lines_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


THREE = {"marlin": exact(40), "machete": exact(30), "humming": exact(1, wrong)}


def test_the_fastest_right_rival_replaces_the_stand_in_and_meets_our_time_in_its_turns(reported, tmp_path):
    row, last = lines_of(reported(INT4, "--json", **THREE))
    wanted = {"best_baseline": "machete", "speedup": 1.5, "stand_in": None}
    wanted |= {"speedup_marlin": 2, "speedup_machete": 1.5, "speedup_humming": None}
    assert {name: row["figures"][name] for name in wanted} == wanted
    assert row["entries"]["humming"]["absent"].startswith("its result is wrong")
    assert "PyTorch" in row["conditions"]
    means = {name: each["speedup"] for name, each in last["summary"]["over"].items() if each["shapes"]}
    assert means == pytest.approx({"best": 1.5, "marlin": 2, "machete": 1.5})
    with Database(tmp_path / "records.db") as database:
        stored = database.latest_comparison(INT4, MACHINE.gpu)
    assert Comparison.from_json(stored) == Comparison.from_json(row)


def test_the_table_and_the_page_name_each_rival_and_the_csv_keeps_its_columns(reported, tmp_path):
    done = reported(INT4, "--html", tmp_path / "page.html", "--fail-below", 1.4, lacking=["humming"], **THREE)
    heading, row = (line.split() for line in done.stdout.splitlines()[:3:2])
    assert "tuner beside rivals Marlin Machete best" in " ".join(heading)
    assert "20.00 40.00 30.00 Machete 1.500× win" in " ".join(row) and done.exit_code == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    (shown,) = page_data(page)["shapes"]["rows"]
    assert [each[0] for each in shown["contenders"]][-3:] == ["Marlin", "Machete", "Humming"]
    assert shown["cells"][-1] == {"text": "1.500×", "small": "win, Machete"}
    assert '<td class="text">Marlin</td>' in page
    assert all(
        "Humming is absent: the package humming is not installed" in each for each in (page, done.stdout)
    )
    raced, dense = (
        next(csv.DictReader(io.StringIO(reported(each, "--csv").stdout))) for each in (INT4, PLAIN)
    )
    assert list(raced) == list(dense) and (raced["best_baseline"], raced["speedup"]) == ("machete", "1.5")


@pytest.mark.parametrize(
    ("gemm", "words", "cause"),
    [
        (PLAIN, [], None),
        (INT4, ["--no-rivals"], None),
        (INT4, [], "the package torch is not installed"),
        (
            replace(INT4, b_dtype="uint4", zero_points=True),
            [],
            "the report has no call for it with b_dtype uint4, zero_points",
        ),
    ],
)
def test_no_process_starts_without_a_rival_to_run(reported, gemm, words, cause):
    done = reported(gemm, "--json", *words, lacking=["torch"])
    row, _ = lines_of(done)
    added = {role: each["absent"] for role, each in list(row["entries"].items())[2:]}
    assert added == (dict.fromkeys(("marlin", "machete", "humming"), cause) if cause else {})
    assert (InProcess.calls, done.exit_code, row["figures"]["speedup"]) == (0, 0, 0.5)


def test_an_unusable_pytorch_is_like_none(reported, monkeypatch):
    monkeypatch.setattr(cuda, "Cuda", lambda: 1 / 0)
    done = reported(INT4, "--fail-below", 0.4)
    assert done.exit_code == 0 and "Marlin is absent: measuring failed: ZeroDivisionError" in done.stdout


def test_our_own_wrong_result_fails_the_row_and_our_absence_passes_no_threshold(reported):
    done = reported(INT4, "--json", ours=exact(1, wrong), **THREE)
    assert (done.exit_code, lines_of(done)[0]["status"]) == (1, "failed")
    done = reported(INT4, "--fail-below", 0.1, ours=lambda *_: 1 / 0, **THREE)
    assert done.exit_code == 1 and "not timed beside its rivals: ZeroDivisionError" in done.stderr


def test_a_rival_is_its_fastest_setting_and_names_those_that_failed(reported, monkeypatch):
    def fused_experts(gemm, *products, config=None):
        return exact(*{None: [50], 1: [25], 2: [1, wrong]}[config and config["rows"]])(gemm, *products)

    monkeypatch.setattr(layer, "_has_tuning", lambda _: False)
    monkeypatch.setattr(layer, "triton_configs", lambda _: [{"rows": 1}, {"rows": 2}])
    monkeypatch.setattr(race, "is_power_limited", lambda *_: True)
    calls = {"fused_experts": fused_experts, "grouped_mm": exact(90), "deep_gemm": exact(80)}
    row, _ = lines_of(reported(LAYER, "--json", **calls))
    theirs = Comparison.from_json(row).entries[Role.FUSED_EXPERTS]
    assert (theirs.name, theirs.tried, theirs.sustained.median_us) == ("fused_experts, 1", 2, 25)
    assert theirs.remarks[0].startswith("left out as fused_experts, 2: its result is wrong")
    assert (row["figures"]["speedup"], row["figures"]["speedup_grouped_mm"]) == (1.25, 4.5)


@pytest.mark.parametrize(("isolated_us", "found"), [(4, (4, "Marlin, b")), (-1, (2, ""))])
def test_each_condition_has_its_own_setting_unless_the_subtraction_leaves_nothing(isolated_us, found):
    samples = {"burst": (2, 3), "isolated": (5, isolated_us)}
    result = Result({}, {kind: {"Marlin": [a, a], "Marlin, b": [b, b]} for kind, (a, b) in samples.items()})
    made = entries._entry("Marlin", result, entries._timings(result))
    assert (made.timing.median_us, made.isolated_name) == found and made.burst.median_us == 2


def test_a_library_and_a_rival_rank_by_their_own_ratios_to_us():
    def best(**times):
        return against_best(comparison(tuner=10, cublaslt_tuned=12, **times)).rival

    assert best(tuner_beside_rivals=20, deep_gemm=22) is Role.DEEP_GEMM
    assert best(tuner_beside_rivals=5, deep_gemm=7) is Role.CUBLASLT_TUNED
    assert best(tuner_beside_rivals=Entry(absent="crashed"), deep_gemm=1) is Role.CUBLASLT_TUNED


def test_a_chart_over_m_draws_the_rivals_with_our_time_beside_them():
    rows = [comparison(m, tuner=10, cublaslt_tuned=12, tuner_beside_rivals=11, marlin=13) for m in (1, 2)]
    (chart,) = page_data(render_page(rows))["speeds"]
    assert [each["name"] for each in chart["series"]] == ["tuner beside rivals", "Marlin", "floor"]


@pytest.mark.parametrize(
    ("gemm", "cause"),
    [
        (replace(INT4, epilogue="bias"), "with epilogue bias"),
        (replace(INT4, b_dtype="int8"), "with b_dtype int8"),
        (replace(INT4, group_size=None), "with group_size none"),
        (replace(INT4, batch_invariant=True), "with batch_invariant"),
        (replace(BLOCKS, out_dtype="float32"), "with out_dtype float32"),
        (replace(PLAIN, **FLOAT8, a_prologue="rms_norm"), "with a_prologue rms_norm"),
        (replace(LAYER, epilogue="relu"), "with epilogue relu"),
        (replace(LAYER, b_layout="kn", b_dtype="bfloat16"), "with b_layout kn"),
        (replace(LAYER, b_dtype="int4", group_size=128), "for integer experts"),
        (replace(PLAIN, experts=4), "for one grouped product"),
    ],
    ids=str,
)
def test_other_work_than_the_rivals_do_is_refused_by_name(gemm, cause):
    assert lineup.refusal(gemm).endswith(cause)


def test_a_folder_of_packages_is_checked_and_searched(tmp_path):
    for python in "python2.7", "any":
        (folder := tmp_path / python / "site-packages").mkdir(parents=True)
        (folder / "humming.py").touch()
    assert entries.Rivals(tmp_path, folder).will_race(INT4)
    for bad, cause in (
        (tmp_path / "none", "holds neither"),
        (tmp_path / "python2.7/site-packages", "is for python2.7"),
    ):
        with pytest.raises(InputError, match=cause):
            entries.Rivals(tmp_path, bad)


def test_the_reports_own_process_imports_no_pytorch():
    program = "import sys, tuner.api.reporting, tuner.report.rivals.runner; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
