"""One flipped bit in a stored text, in rows with a checksum and in those of format 5, which have none."""

import re
import sys
import warnings
from dataclasses import replace

import pytest

import tuner
from tests.api.stored import GEMM, SLOW, contents, record, store
from tests.database.rows import add, trial
from tests.database.test_database import execute
from tests.support.fake_jobs import FakeJobs, tune
from tuner.api.machine import Machine
from tuner.api.reporting import Reporter
from tuner.cli import app
from tuner.database import Database, Outcome
from tuner.database.rows import NO_KERNEL
from tuner.errors import DatabaseError
from tuner.hardware import H100
from tuner.integrations.export.contents import gather
from tuner.plan import Schedule
from tuner.report.comparison import Comparison, Entry, Role, Timing
from tuner.runtime.sources import read_served

NO_GPU = Machine(H100, absence="no driver")
ENTRIES = {Role.TUNER: Entry("a", Timing.single(2.5)), Role.CUBLASLT_DEFAULT: Entry("b", Timing.single(1.0))}
# The table, the column, and the text whose first byte is damaged.
NAMES = [
    ("comparisons", "data", "median_us"),
    ("comparisons", "data", "entries"),
    ("comparisons", "data", "cublaslt_default"),
    ("comparisons", "data", "measured"),
    ("gpus", "description", "clock_mhz"),
    ("gpus", "description", "sm_90a"),
    ("environments", "key", "toolchain"),
    ("workloads", "key", 'n"'),
    ("workloads", "key", "{"),
    ("trials", "schedule", "wgmma"),
    ("trials", "schedule", "tile_m"),
    ("trials", "outcome", "timed"),
    ("unbuilt", "schedule", "mma"),
    ("unbuilt", "status", "measured"),
]
FIGURES = [
    ("comparisons", "data", "2.5"),
    ("gpus", "description", "1980"),
    ("gpus", "key", "H100"),
    ("environments", "key", "13.0"),
    ("workloads", "key", "512"),
    ("trials", "schedule", "64"),
    ("trials", "rules", "mma"),
    ("unbuilt", "schedule", "32"),
]


def early(row):
    """The row without the decisions that format 5 lacks."""
    newer = "low_latency", "prefetch_b", "mirror", "fold_norm", "clip_rows", "early_reads"
    decisions = tuple(each for each in row.schedule.decisions if each[0] not in newer)
    return replace(row, schedule=Schedule.of(row.schedule.rule, dict(decisions)))


@pytest.fixture
def full(a):
    store(add(a, 1, early(trial())), early(record()), record(schedule=SLOW, kernel=NO_KERNEL))
    with Database(a) as database:
        database.add_comparison(GEMM, H100, Comparison(GEMM, H100, "measured", ENTRIES).to_json())
    return a


def flip(path, table, column, text, bit=1):
    ((stored,),) = execute(path, f"SELECT CAST({column} AS BLOB) FROM {table} WHERE id = 1")
    damaged = bytearray(stored)
    damaged[stored.index(text.encode())] ^= bit
    execute(path, f"UPDATE {table} SET {column} = CAST(? AS TEXT) WHERE id = 1", bytes(damaged))


def as_format_5(path):
    for (table,) in execute(path, "SELECT name FROM sqlite_master WHERE sql LIKE '%row_crc%'"):
        execute(path, f"ALTER TABLE {table} DROP COLUMN row_crc")
    for table in ("records", "unbuilt"):
        for column in ("isolated_us", "is_burst"):
            execute(path, f"ALTER TABLE {table} DROP COLUMN {column}")
    execute(path, "PRAGMA user_version = 5")
    return path


def recalled(path):
    with Database(path) as database:
        return Reporter(database, database.records(), H100, None, print).recall(GEMM)


@pytest.mark.parametrize("bit", [1, 128], ids=["another letter", "no UTF-8"])
@pytest.mark.parametrize(("table", "column", "text"), NAMES)
def test_verify_names_a_damaged_row_that_has_no_checksum(full, db_command, table, column, text, bit):
    flip(as_format_5(full), table, column, text, bit)
    status, _, err = db_command(full, "verify", on=NO_GPU)
    assert (status, f"row 1 of {table}" in err, "Every checksum is right" in err) == (2, True, False)


@pytest.mark.parametrize(("table", "column", "text"), FIGURES)
def test_verify_names_a_row_whose_figure_has_changed(full, db_command, table, column, text):
    flip(full, table, column, text)
    status, _, err = db_command(full, "verify", on=NO_GPU)
    assert (status, f"row 1 of {table}" in err) == (2, True)


@pytest.mark.parametrize("is_old", [False, True])
def test_verify_finds_nothing_in_a_sound_file(full, db_command, is_old):
    status, _, err = db_command(as_format_5(full) if is_old else full, "verify", on=NO_GPU)
    assert (status, "Every checksum is right" in err) == (1, True)


@pytest.mark.parametrize(("table", "column", "text"), NAMES)
def test_each_reader_names_the_row_or_does_not_need_it(full, b, db_command, monkeypatch, table, column, text):
    def command(*words):
        monkeypatch.setattr(sys, "argv", ["tuner", *words, "--db", str(full)])
        monkeypatch.setattr(app, "_run", lambda run, _: run(standalone_mode=False))
        app.main()

    flip(as_format_5(full), table, column, text)
    for words in ((b, "merge", full), (full, "export")):
        status, _, err = db_command(*words)
        assert (status, f"row 1 of {table}" in err) == (1, True)
    assert db_command(b, "verify", on=NO_GPU)[0] == 1
    for read in (
        lambda: tuner.load(full),
        lambda: read_served(full),
        lambda: recalled(full),
        lambda: command("show", "512x512x512"),
        lambda: command("show", "512x512x512", "--top", "3"),
        lambda: command("db", "list"),
        lambda: tune(full, [tuner.Gemm(64, 64, 64)], FakeJobs(), trials=1, rules="mma"),
    ):
        with warnings.catch_warnings(record=True, action="always") as said:
            try:
                read()
            except DatabaseError as error:
                said.append(error)
        named = [text for each in said if "damaged" in (text := str(each))]
        assert all(f"row 1 of {table}" in text for text in named)


@pytest.mark.parametrize(("is_old", "text"), [(True, "median_us"), (False, "median_us"), (False, "2.5")])
def test_a_damaged_comparison_is_not_shown_and_the_kernels_are_still_served(full, is_old, text):
    flip(as_format_5(full) if is_old else full, "comparisons", "data", text)
    with pytest.warns(UserWarning, match="row 1 of comparisons"):
        assert read_served(full) == ([early(record())], [], {})
    with pytest.warns(UserWarning, match="row 1 of comparisons"):
        tuner.load(full)
    with pytest.raises(DatabaseError, match=r"row 1 of comparisons.*tuner db merge"):
        recalled(full)


@pytest.mark.parametrize("change", ["time_us = 1.0", "first_m = 1"])
def test_a_record_whose_time_or_range_has_changed_is_not_served(full, change):
    execute(full, f"UPDATE records SET {change}")
    with pytest.raises(DatabaseError, match="row 1 of records: it fails its checksum"):
        tuner.load(full)


def test_the_advised_command_saves_the_sound_rows(full, b, db_command):
    flip(full, "trials", "schedule", "64")
    err = db_command(full, "verify", on=NO_GPU)[2]
    assert db_command(b, *re.findall(r"run: tuner db (.*) --db NEW.db", err)[0].split())[0] == 1
    assert (contents(b), recalled(b).entries[Role.CUBLASLT_DEFAULT].burst.median_us) == (
        ([early(record())], []),
        1,
    )


def with_a_damaged_failure(path, outcome):
    """Another workload has a sound record."""
    add(path, 1, trial(outcome, gemm=replace(GEMM, n=1024)), record())
    flip(path, "workloads", "key", "{")
    return path


def test_the_damaged_key_of_a_workload_that_hung_stops_no_export_or_merge(a, b, db_command):
    store(b, newcomer := record(gemm=replace(GEMM, k=256)))
    with pytest.warns(UserWarning, match="row 1 of workloads.*tuner db merge"):
        assert gather([with_a_damaged_failure(a, Outcome.HANG)], False)[0].records == [record()]
    with pytest.warns(UserWarning, match="row 1 of workloads"):
        assert db_command(a, "merge", b)[0] == 0
    assert read_served(a).records == [record(), newcomer]


def test_nothing_is_served_while_a_wrong_result_could_be_of_any_workload(a, b, db_command):
    with pytest.raises(DatabaseError, match=r"row 1 of workloads.*tuner db merge"):
        read_served(with_a_damaged_failure(a, Outcome.WRONG_RESULT))
    assert db_command(b, "merge", a)[0] == 1
    assert read_served(b).records == [record()]
