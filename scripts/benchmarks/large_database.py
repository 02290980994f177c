"""Times the lookups in a database of a million trials. It needs no GPU.

    scripts/bench large_database --db large.db --shapes 1000
    scripts/bench large_database --db many.db --shapes 5000 --trials 100000 --comparisons --commands

A missing database is made first, from real schedules and kernels. With `--commands`, each row is a whole
process, with its start-up, its printing and any compiler that it runs.
"""

import argparse
import itertools
import json
import lzma
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import tuner
from tests.support.released import released
from tuner.api.machine import Machine
from tuner.api.stored import best_record, listed_records
from tuner.database import Database, Outcome, Trial, columns
from tuner.database.jsonl import from_json
from tuner.database.rows import grouped
from tuner.hardware import A100
from tuner.search.trial_log import HISTORY_TRIALS

ROOT = Path(__file__).parents[2]
GEMM = tuner.Gemm(1, 1024, 8192)
SIZES_OF_M = 50  # for each N


def gemm_at(number):
    return replace(GEMM, m=16 * (1 + number % SIZES_OF_M), n=GEMM.n + 64 * (number // SIZES_OF_M))


def logged_schedules():
    with lzma.open(ROOT / "logs/h200-trials.jsonl.xz") as lines:
        rows = (from_json(row) for row in map(json.loads, lines) if row["kind"] == "trial")
        return list(dict.fromkeys(row.schedule for row in rows))


def make(path, shapes, trials, schedules, comparisons=False):
    """Each shape has a record of each family, and no two records share a binary or a plan.

    The oldest trial is another GPU's, which is the worst case for finding a GPU's newest.
    """
    with tempfile.TemporaryDirectory() as folder, Database(released(1, Path(folder, "db"))) as database:
        models, (comparison,) = database.records(), database.latest_comparisons().values()
    with Database(path, create=True) as database, (tables := database.tables).transaction():
        trial = Trial(GEMM, A100, models[0].schedule, models[0].environment, Outcome.TIMED, 9.0)
        tables.insert("trials", tables.context(trial) | columns.of_trial(trial))
        keys = [schedule.key for schedule in schedules]
        by_rule = grouped([*schedules, *(each.schedule for each in models)], lambda each: each.rule)
        turns = {rule: itertools.cycle(own) for rule, own in by_rule.items()}
        for number in range(shapes):
            trial = replace(trial, gemm=gemm_at(number), gpu=models[0].gpu)
            row = tables.context(trial) | columns.of_trial(trial)
            for index in range(number, trials, shapes):
                tables.insert("trials", row | {"schedule": keys[index // shapes % len(keys)]})
            for model in models:
                plan = replace(model.kernel.plan, workspace_bytes=number)
                kernel = replace(model.kernel, cubin=model.kernel.cubin + str(number).encode(), plan=plan)
                schedule = next(turns[model.schedule.rule])
                tables.insert_record(replace(model, gemm=trial.gemm, schedule=schedule, kernel=kernel))
            if comparisons:
                data = json.dumps(comparison | {"workload": json.loads(trial.gemm.key)})
                tables.insert("comparisons", tables.subject(trial.gemm, trial.gpu) | {"data": data})


def in_database(read):
    def lookup(path, gpu):
        with Database(path) as database:
            return read(database, gpu)

    return lookup


def begin_a_write(database, _):
    with database.tables.transaction():
        pass


LOOKUPS = {
    "tuner.load": lambda path, _: tuner.load(path),
    "tuner.load and explain": lambda path, _: tuner.load(path).explain(gemm_at(1)),
    "opening for a write": in_database(begin_a_write),
    "one shape's trials": in_database(lambda database, gpu: database.trials(gemm_at(1), gpu)),
    "one shape's records": in_database(lambda database, gpu: database.records(gemm_at(1), gpu)),
    "a GPU's newest trials": in_database(
        lambda database, gpu: database.trials(gpu=gpu, newest=HISTORY_TRIALS)
    ),
    "a rare GPU's": in_database(lambda database, _: database.trials(gpu=A100, newest=HISTORY_TRIALS)),
    "tuner show": lambda path, gpu: best_record(path, gemm_at(1), Machine(gpu), None),
    "tuner db list": in_database(lambda database, _: listed_records(database.records())),
}


def seconds(name, path):
    """Wall and processor time of the first call in this process, with opening and without imports."""
    with Database(path) as database:
        (newest,) = database.trials(newest=1)
    assert tuner.load
    wall, processor = time.perf_counter(), time.thread_time()
    LOOKUPS[name](path, newest.gpu)
    return time.perf_counter() - wall, time.thread_time() - processor


LAYER = f"torch.nn.Sequential(torch.nn.Linear({GEMM.k}, {GEMM.n}, dtype=torch.half, device='meta'))"
# Python's arguments. Each prints to a file of its own name, and may read what an earlier one has written.
COMMANDS = {
    "python": "-c pass",
    "import tuner": "-c 'import tuner'",
    "tuner --version": "-m tuner --version",
    "tuner shapes": "-m tuner shapes llm",
    "reading the file": """-c 'import hashlib; hashlib.file_digest(open("db", "rb"), "sha256")'""",
    "tuner.load": """-c 'import tuner; tuner.load("db")'""",
    "import torch": "-c 'import torch'",
    "tuner.torch.apply": f"""-c "import torch, tuner; tuner.torch.apply({LAYER}, 'db')" """,
    "import tvm.relax": "-c 'import tvm.relax'",
    "tuner.relax.Database": """-c 'import tuner.relax; tuner.relax.Database("db")'""",
    "tuner show": f"-m tuner show {gemm_at(1).size_text} --db db",
    "tuner db list": "-m tuner db list --db db",
    "tuner db verify": "-m tuner db verify --db db",
    "tuner db export": "-m tuner db export --db db",
    "tuner db import": "-m tuner db import 'tuner db export' --db imported.db",
    "tuner db merge": "-m tuner db merge db --db merged.db",
    "tuner export": "-m tuner export db -o bundle",
    "tuner.load of a bundle": """-c 'import tuner; tuner.load("bundle")'""",
    "tuner report --stored --html": "-m tuner report --stored --db db --html page.html",
    "tuner report --stored --m": "-m tuner report --stored --db db --m 1..800",
}


def command_rows(path, names):
    """A process's memory counts from this one's, so the smallest figures are too high."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "db").symlink_to(path.resolve())
        for name in names:
            with Path(folder, name).open("w") as output:
                command = [sys.executable, *shlex.split(COMMANDS[name])]
                with subprocess.Popen(command, cwd=folder, stdout=output) as process:
                    _, status, usage = os.wait4(process.pid, 0)
            figures = {"processor_s": usage.ru_utime + usage.ru_stime, "peak_mb": usage.ru_maxrss // 1024}
            yield {"command": name, "status": os.waitstatus_to_exitcode(status), **figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", type=Path, required=True)
    parser.add_argument("--shapes", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--only", choices=LOOKUPS)
    parser.add_argument("--comparisons", action="store_true", help="give each new shape a report's result")
    parser.add_argument("--commands", nargs="*", choices=COMMANDS, metavar="NAME", help="default: all")
    options = parser.parse_args()
    if not options.db.exists():
        make(options.db, options.shapes, options.trials, logged_schedules(), options.comparisons)
    if options.commands is not None:
        for row in command_rows(options.db, options.commands or COMMANDS):
            print(json.dumps(row), flush=True)
        return
    if options.only:
        print(json.dumps(seconds(options.only, options.db)))
        return
    for name in LOOKUPS:
        command = [sys.executable, "-m", __spec__.name, "--db", options.db, "--only", name]
        wall_s, processor_s = json.loads(subprocess.check_output(command))
        print(json.dumps({"lookup": name, "wall_s": wall_s, "processor_s": processor_s}), flush=True)


if __name__ == "__main__":
    main()
