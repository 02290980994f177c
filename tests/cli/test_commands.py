"""The programs as users run them, with no GPU in sight. The cubins are real."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import python, tuner
from tests.support.fake_jobs import FakeJobs, tune
from tuner.cli import main, tune_gemm
from tuner.database import Database
from tuner.workload import COLUMNS, Gemm


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    (folder / "list.csv").write_text("m,n,k,dtype,b_layout\n33,77,111,int8,kn\n64,64,64,float64,kn\n")
    return folder, python("-m", "tuner", "tune", "1024x1024x1024", "list.csv", "--json", cwd=folder)


def test_without_a_gpu_real_cubins_are_stored_as_predicted(tuned):
    folder, done = tuned
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert [row["status"] for row in rows] == ["predicted", "predicted", "unsupported"]
    assert all(row["time_us"] is None and set(row) >= {*COLUMNS, "schedule"} for row in rows)
    assert "Not measuring" in done.stderr
    assert "never run, checked or timed" in done.stderr
    with Database(folder / "logs/records.db") as database:
        assert [record.kernel.cubin[:4] for record in database.records()] == [b"\x7fELF"] * 2


def test_shapes_that_a_run_does_not_reach_are_skipped_and_not_failed(tmp_path):
    arguments = "tune", "64x64x64", "128x64x64", "--budget", "1e-9"
    table, lines = tuner(*arguments, cwd=tmp_path), tuner(*arguments, "--json", cwd=tmp_path)
    assert (table.returncode, table.stdout.count(" skipped ")) == (1, 2)
    assert "2 skipped." in table.stderr and "failed" not in table.stdout + table.stderr
    assert [json.loads(line)["status"] for line in lines.stdout.splitlines()] == ["skipped"] * 2


@pytest.mark.parametrize(
    ("target", "rule", "arch"),
    [("a100", "mma", "sm_80"), ("H200", "wgmma", "sm_90a"), ("b200", "mma", "sm_100")],
)
def test_a_target_gets_its_own_architecture(tmp_path, target, rule, arch):
    flags = "--target", target, "--dtype", "bf16", "--b-layout", "nk"
    done = tuner("tune", "512x512x512", *flags, cwd=tmp_path)
    assert done.returncode == 0
    assert f"512x512x512 bfloat16 nk predicted - - - {rule}" in " ".join(done.stdout.split())
    assert f"bytes of {arch}" in tuner("show", "512x512x512", *flags, cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (["1024x1024x1024"], ["wgmma.mma_async", "@T.prim_func", "sample_categorical"]),
        (["33x77x111", "--dtype", "int8"], ["mma.sync.aligned.{}", "@T.prim_func", "sch.tensorize"]),
    ],
)
def test_show_prints_the_code(tuned, shape, expected):
    printed = tuner("show", *shape, "--cuda", "--tir", "--trace", cwd=tuned[0]).stdout
    is_small = json.loads(tuned[1].stdout.splitlines()[1])["schedule"]["small_instruction"]
    instruction = "m8n8k16" if is_small else "m16n8k32"
    assert [text for text in expected if text.format(instruction) not in printed] == []


def test_db_list_gives_speeds_only_for_measured_records(tuned, tmp_path):
    assert tuner("db", "list", cwd=tuned[0]).stdout.count(" predicted ") == 2
    tune(tmp_path / "fake.db", [Gemm(1024, 1024, 1024)], FakeJobs(on_final=lambda _: 8.0), trials=2)
    listed = " ".join(tuner("db", "list", "--db", "fake.db", cwd=tmp_path).stdout.split())
    assert "1024x1024x1024 float16 kn NVIDIA H100 80GB HBM3 measured 8.00 268.4 25%" in listed


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["tune", "bad.csv"], 2, "bad.csv:3: "),
        (["tune", "64x64"], 2, "64x64"),
        (["tune"], 2, "classic"),
        (["tune", "8x8x8", "--dtype", "float17"], 2, "float17"),
        (["tune", "8x8x8", "--target", "z80"], 2, "unknown target 'z80'"),
        (["tune", "8x8x8", "--rules", "wmma"], 2, "rules must be among mma, wgmma"),
        (["tune", "8x8x8", "--trials", "-1"], 2, "trials must be"),
        (["tune", "8x8x8", "--budget", "nan"], 2, "budget must be"),
        (["tune", "8x8x8", "--db", "bad.csv"], 2, "bad.csv is not a tuner database"),
        (["db", "list", "--db", "~no-such-user/x.db"], 2, "is not a path to a database"),
        (["db", "list"], 2, "there is no database at logs/records.db"),
    ],
)
def test_bad_input_gets_its_cause_and_changes_nothing(tmp_path, arguments, status, message):
    (tmp_path / "bad.csv").write_text(text := "m,n,k\n1,2,3\n4,-5,6\n")
    done = tuner(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == [text]


@pytest.mark.parametrize(
    ("buffering", "arguments"),
    [
        ([], ["--version"]),
        ([], ["--help"]),
        ([], ["shapes", "llm"]),
        (["-u"], ["shapes", "llm"]),
        ([], ["db", "list"]),
        ([], ["db", "list", "--json"]),
    ],
)
def test_a_full_disk_under_the_output_gets_one_line(tuned, monkeypatch, buffering, arguments):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with Path("/dev/full").open("w") as full:
        done = python(*buffering, "-m", "tuner", *arguments, cwd=tuned[0], stdout=full)
    assert (done.returncode, done.stderr) == (1, "error: [Errno 28] No space left on device\n")


def test_a_reader_that_has_left_gets_no_message(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        done = python("-m", "tuner", "--version", cwd=tmp_path, stdout=pipe)
    assert (done.returncode, done.stderr) == (1, "")


def test_help_has_a_word_after_each_option_with_a_value_and_no_python_types(monkeypatch, capsys):
    def help_of(program, *words):
        monkeypatch.setattr(sys, "argv", ["tuner", *words, "--help"])
        with pytest.raises(SystemExit):
            program()
        page = capsys.readouterr().out
        commands = re.findall(r"^│ (\w+)", page.partition("─ Commands")[2], re.MULTILINE)
        return page + "".join(help_of(program, *words, each) for each in commands)

    monkeypatch.setenv("COLUMNS", "200")
    pages = " ".join((help_of(tune_gemm) + help_of(main)).split())
    assert re.findall(r"<[\w\[\]|]+>|\.\.\.[\]}]\.\.\.", pages) == []
    expected = (
        "tuner db verify [",
        "tuner model train [",
        "--b-layout LAYOUT How",
        "--batch N Indep",
        "--json Print",
    )
    assert [text for text in expected if text not in pages] == []


def test_a_missing_record_gives_the_command(tuned):
    done = tuner("show", "8x8x8", "--b-layout", "nk", cwd=tuned[0])
    assert done.returncode == 1
    assert "tune-gemm 8x8x8 --b-layout nk --db logs/records.db" in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--dtype", "float32"), "compute_dtype tf32"), (("--dtype", "e4m3", "--target", "a100"), "no float8")],
)
def test_what_cannot_be_tuned_gives_the_cause_and_no_command(tuned, flags, cause):
    done = tuner("show", "8x8x8", *flags, cwd=tuned[0])
    assert done.returncode == 1 and cause in done.stderr and "tune-gemm" not in done.stderr


def test_the_switch_for_a_constant_b_reaches_every_command(tmp_path):
    shape = "64x64x64", "--constant-b"
    (tmp_path / "list.csv").write_text(listed := tuner("shapes", *shape, cwd=tmp_path).stdout)
    assert tuner("shapes", "list.csv", cwd=tmp_path).stdout == listed
    row = json.loads(tuner("tune", *shape, "--json", cwd=tmp_path).stdout)
    assert (list(row)[12:14], list(row.items())[18]) == (["count", "status"], ("constant_b", True))
    assert "64x64x64 float16 kn constant_b" in tuner("show", *shape, cwd=tmp_path).stdout
    assert tuner("show", "64x64x64", cwd=tmp_path).returncode == 1
    assert " kn,const " in tuner("db", "list", cwd=tmp_path).stdout
    (reported,) = csv.DictReader(tuner("report", *shape, "--csv", cwd=tmp_path).stdout.splitlines())
    assert reported["constant_b"] == "True"


def test_a_function_in_te_is_tuned_by_the_command_that_a_miss_suggests(tmp_path):
    (tmp_path / "steps.py").write_text("from tvm import topi\ndef cap(x):\n    return topi.minimum(x, 6)\n")
    flags = "--batch", "2", "--epilogue", "bias+steps:cap", "--db", "my records.db"
    with Database(tmp_path / flags[-1], create=True):
        missed = tuner("show", "64x64x64", *flags, cwd=tmp_path).stderr
    done = tuner("tune", *shlex.split(missed.partition("Tune it with: tune-gemm")[2]), cwd=tmp_path)
    assert "64x64x64,batch=2,bias+min(x,6.0) float16 kn predicted" in " ".join(done.stdout.split())


def test_tune_works_from_a_script_with_no_main_guard_and_leaves_tvm_to_its_workers(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, tuner\n"
        "(result,) = tuner.tune([tuner.Gemm(64, 64, 64, dtype='bfloat16')], db='my.db')\n"
        "print(result.status, result.time_us, 'tvm' in sys.modules, type(tuner.load('my.db')).__name__)\n"
    )
    assert python("script.py", cwd=tmp_path).stdout == "predicted None False Kernels\n"


def test_no_command_waits_for_the_imports_of_another():
    slow = {"ijson", "numpy", "openpyxl", "scipy", "tvm", "xopen"}
    program = f"import sys, tuner.cli.app; print(*{slow} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
