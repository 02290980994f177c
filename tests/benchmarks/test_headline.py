"""The check of the headline, on a clock that counts launches."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from scripts.benchmarks import headline
from tests.api.stored import GEMM, record, store
from tests.measure.test_benchmark import Clock
from tests.report.made_up import comparison
from tuner.database import Database
from tuner.errors import InputError
from tuner.hardware import H100
from tuner.report.comparison import Entry
from tuner.workload import B

WON, LOST, UNTUNED = replace(GEMM, m=16, count=4), replace(GEMM, m=16, n=64, count=2), replace(GEMM, n=8)
TIMES_US = {
    "tuner": {WON: 600, LOST: 900, GEMM: 1800},
    "default": {WON: 1000, LOST: 500, GEMM: 2000, UNTUNED: 500},
}


def row(gemm):
    if gemm == UNTUNED:
        return replace(comparison(status="missing", tuner=Entry(absent="no record")), gemm=gemm)
    made = comparison(tuner=TIMES_US["tuner"][gemm], cublaslt_default=TIMES_US["default"][gemm])
    return replace(made, gemm=gemm)


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Returns the exit status, the printed lines, and what was launched."""
    db, launched = store(tmp_path / "records.db", record(WON), record(LOST), record(GEMM)), []
    with Database(db) as database:
        database.add_comparison(LOST, H100, row(LOST).to_json())
    clock = Clock(SimpleNamespace(allocate=lambda *_: 0, fill_bytes=None, launch=None))

    def tick(name, time_us, addresses=None):
        clock.now_us += time_us
        launched.append((name, addresses))

    def loadable(side, gemm):
        def launch(addresses):
            tick(f"{side} {gemm.n}", TIMES_US[side][gemm], addresses)

        return SimpleNamespace(load=lambda *_: SimpleNamespace(workspace_bytes=0, launch=launch))

    harness = SimpleNamespace(
        device=clock, gpu=H100, fill=lambda *_: None, read_through=print, spacer=lambda: tick("spacer", 300)
    )
    fakes = {
        **{
            "gpu_at": lambda _: H100,
            "Device": lambda _: clock,
            "Harness": lambda *_: harness,
            "TURN_S": 0.01,
        },
        "addition_of_pytorch": lambda _: harness.spacer,
        "Guest": lambda _, gemm: loadable("tuner", gemm),
        "LibraryDefault": lambda gemm: loadable("default", gemm),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(headline, name, fake)

    def run(rows):
        monkeypatch.setattr(headline, "reported", lambda *_: (rows, 0.0))
        status = headline.run([], str(db))
        return status, list(map(json.loads, capsys.readouterr().out.splitlines())), launched

    return run


def test_a_run_in_order_is_routed_and_agrees_with_the_headline(bench):
    status, lines, launched = bench([row(WON), row(LOST), row(GEMM)])
    found = [(line.get("phase"), line["today_us"], line["tuner_us"]) for line in lines]
    assert found == [(None, 5000, 3400), (None, 2000, 1800), ("decode", 5000, 3400), ("prefill", 2000, 1800)]
    assert (status, [line["points"] for line in lines]) == (0, pytest.approx([0] * 4))
    start = [name for name, _ in launched].index("tuner 512") - 1
    names, addresses = zip(*launched[start : start + 12], strict=True)
    assert (set(names[::2]), names[1::2]) == ({"spacer"}, ("tuner 512", "default 64", "tuner 512") * 2)
    assert len({each[B] for each in addresses[1::6] + addresses[5::6]}) == 4


def test_an_untuned_shape_is_run_and_a_headline_that_is_off_fails(bench):
    status, (_, phase), _ = bench([row(GEMM), row(UNTUNED)])
    assert (status, phase["measured"]) == (0, pytest.approx(200 / 2500))
    flattering = replace(comparison(tuner=1700, cublaslt_default=2000), gemm=GEMM)
    status, (_, phase), _ = bench([flattering])
    assert (status, phase["points"]) == (3, pytest.approx(5))


def test_a_report_over_m_is_a_mean_pass_and_needs_every_layer_at_every_m(bench):
    won, lost, long = (replace(row(gemm), record_m=gemm.m) for gemm in (WON, LOST, GEMM))
    assert [line["today_us"] for line in bench([won, lost])[1]] == [5000, 5000]
    with pytest.raises(InputError, match="not every layer has a row at M = 512"):
        bench([won, lost, long])
