"""Times a sweep from a cold cache, by phase, and races its records against those of an exported one.

    scripts/bench sweep 4096x4096 --against logs/h200-sweep.jsonl.xz
    scripts/bench sweep 6144x4096 4096x4096 24576x4096 4096x12288 151936x4096
    scripts/bench sweep --model qwen3-8b --mode compiled

The seconds include the imports, but not the compiling of the launcher, which a wheel brings along. Phases run
side by side: `plan` in a process of its own, `build` on every core, and the others on the GPU.

With `--model`, the seconds are those of one call of `tuner.torch.tune`, with its recording and applying.
The model has random weights, and needs transformers.

The race builds the export's schedules again, and times both kernels at random M: briefly at many, and in a
short final benchmark, with every check, at fewer. A speed above 1 means that the new record is faster.
The run's folder also gets an export of the new sweep.
"""

import argparse
import json
import lzma
import math
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from scripts.benchmarks.model_cases import DECODERS
from scripts.benchmarks.runs import FOLDER_VARIABLE
from tuner.api.defaults import DEFAULT_TRIALS
from tuner.api.run import Listener, Settings
from tuner.api.tuning import open_run, tune_with
from tuner.database import Database, Failure, Record, Status, best_records, jsonl
from tuner.errors import CudaError, TunerError
from tuner.measure.worker import Worker
from tuner.report.sizes import random_m
from tuner.rules.families import completed, describe, families_named
from tuner.runtime.native.build import launcher_path, operator_path
from tuner.runtime.selection import span_at, spans_of
from tuner.shapes import m_ranges, read_shapes

FINAL_S = 0.4
EXAMPLE_TOKENS = 16
# The name of each race, whether its M are log-uniform, how many there are, and whether it ends in a final.
RACES = (("uniform", False, 80, False), ("log-uniform", True, 80, False), ("sustained", False, 20, True))


class Phases(Listener):
    """Adds up the seconds of each phase, and notes when the anchors and the spans of each shape end."""

    def __init__(self):
        self.start = time.monotonic() - time.process_time()
        self.seconds, self.calls, self.ends = Counter(), Counter(), {}

    def finished(self, result):
        self.ends["anchors"] = self.elapsed_s

    def swept(self, result):
        self.ends[f"{result.gemm.n}x{result.gemm.k}"] = self.elapsed_s

    def warned(self, text):
        print(text, file=sys.stderr)

    @property
    def elapsed_s(self):
        return round(time.monotonic() - self.start, 2)

    @contextmanager
    def watching(self):
        """Counts the calls of the planning, build and measuring processes, by their methods."""
        call = Worker.call
        with mock.patch.object(
            Worker, "call", lambda *args, **options: self.timed(args[1], call, args, options)
        ):
            yield

    def timed(self, phase, function, args, options):
        start = time.monotonic()
        try:
            return function(*args, **options)
        finally:
            self.seconds[phase] += time.monotonic() - start
            self.calls[phase] += 1

    def summary(self):
        phases = {
            name: {"s": round(s, 2), "calls": self.calls[name]} for name, s in self.seconds.most_common()
        }
        own = {"search_process_s": round(time.process_time(), 2), "cores": len(os.sched_getaffinity(0))}
        return {"seconds": self.elapsed_s, **own, "ended_s": self.ends, "phases": phases}


def exported_records(path):
    with lzma.open(path, "rt", encoding="utf-8") as lines:
        rows = (jsonl.from_json(row) for row in map(json.loads, lines) if row["kind"] == "record")
        return [each for each in rows if isinstance(each, Record) and each.status is Status.MEASURED]


def race(jobs, new, old, ranges, races=RACES):
    """Yields a row for each race between two sweeps of one workload."""
    new, old = (spans_of(best_records(each)) for each in (new, old))
    builds = {each.record.gemm: jobs.build(each.record.gemm, completed(each.record.schedule)) for each in old}
    for seed, (name, logarithmic, count, is_final) in enumerate(races):
        speeds = {}
        for m in sorted(random_m(ranges, count, seed, logarithmic=logarithmic)):
            ours, theirs = (span_at(m, spans).record for spans in (new, old))
            kernels = [ours.kernel, builds[theirs.gemm].result()]
            new_us, old_us = _times_us(jobs, replace(ours.gemm, m=m), kernels, is_final)
            speeds[m] = round(old_us / new_us, 4)
        error = statistics.stdev(map(math.log, speeds.values())) / math.sqrt(len(speeds))
        mean = statistics.geometric_mean(speeds.values())
        yield {"race": name, "speed": round(mean, 4), "standard_error": round(error, 4), "by_m": speeds}


def _times_us(jobs, gemm, kernels, is_final):
    _raise_failure(gemm, kernels)
    found = (jobs.final(gemm, kernels, FINAL_S) if is_final else jobs.brief(gemm, kernels)).result()
    _raise_failure(gemm, found if isinstance(found, list) else [found])
    return [(each if is_final else each.times).back_to_back_us for each in found]


def _raise_failure(gemm, results):
    for each in results:
        if isinstance(each, Failure):
            raise CudaError(f"{gemm}: {each.outcome}, {each.detail}")


def keep_export(db):
    """Leaves an export in the run's folder, and returns the records."""
    with Database(db) as database:
        export = lzma.compress("".join(jsonl.json_lines(database)).encode())
        Path(os.environ.get(FOLDER_VARIABLE, db.parent), "sweep.jsonl.xz").write_bytes(export)
        return database.records()


def model_and_tokens(name):
    """Builds the native libraries meanwhile, since a wheel brings them along."""
    with ThreadPoolExecutor() as pool:
        builds = [pool.submit(each) for each in (launcher_path, operator_path)]
        import torch

        from scripts.benchmarks import networks

        if not torch.cuda.is_available():
            raise CudaError("this needs a GPU, and PyTorch's CUDA build")
        with torch.device("cuda"):
            built = networks.qwen3(False, name).eval(), torch.arange(EXAMPLE_TOKENS)[None]
        torch.cuda.synchronize()
        for each in builds:
            each.result()
    return built


def measure_model(arguments, folder):
    """Yields the one row for a call of `tuner.torch.tune`. It raises if some workload has no kernel."""
    model, tokens = model_and_tokens(arguments.model)
    db, phases = folder / "records.db", Phases()
    phases.start = time.monotonic()
    from tuner.torch import tuning

    record = tuning.record
    with (
        phases.watching(),
        warnings.catch_warnings(record=True) as warned,
        mock.patch.object(
            tuning, "record", lambda *args, **options: phases.timed("record", record, args, options)
        ),
    ):
        applied = tuning.tune(model, tokens, db, m=arguments.m, mode=arguments.mode)
    summary, records = phases.summary(), keep_export(db)
    counts = Counter(str(each.gemm.any_m).replace("1x", "Mx", 1) for each in records)
    yield {"gpu": records[0].gpu.name, "records": len(records), **summary, "workloads": counts}
    print(*(each.message for each in warned), applied, sep="\n", file=sys.stderr)
    if failed := [str(each.message) for each in warned if "there is no kernel" in str(each.message)]:
        raise CudaError(failed[0])


def measure(arguments, folder):
    """Yields the rows to print. It raises if some M has no record."""
    columns, ranges = {"dtype": arguments.dtype, "b_layout": arguments.b_layout}, m_ranges(arguments.m)
    gemms, phases = read_shapes(arguments.shapes, columns, lambda _: None, any_m=True), Phases()
    before = time.monotonic()
    launcher_path()
    phases.start += time.monotonic() - before
    db, settings = folder / "records.db", Settings(families_named(arguments.rules), DEFAULT_TRIALS)
    with open_run(settings, phases, None, None, None) as (run, jobs):
        if not run.measures:
            raise CudaError(f"this needs a GPU: {run.machine.absence}")
        with phases.watching():
            results = tune_with(run, jobs, gemms, db, ranges)
        yield {"gpu": run.machine.gpu.name, "records": len(results), **phases.summary()}
        records = keep_export(db)
        for each in results:
            if each.schedule is None:
                raise CudaError(f"{each.gemm}: {each.reason}")
        yield {
            "spans": [
                [each.gemm.size_text, round(each.time_us, 2), describe(each.schedule)] for each in results
            ]
        }
        exported = defaultdict(list)
        for record in exported_records(arguments.against) if arguments.against else ():
            exported[record.gemm.any_m].append(record)
        for gemm in filter(exported.__contains__, (each.any_m for each in gemms)):
            yield from race(
                jobs, [each for each in records if each.gemm.any_m == gemm], exported[gemm], ranges
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", metavar="NxK")
    parser.add_argument("--model", choices=DECODERS, help="a whole model, in place of shapes")
    parser.add_argument("--mode", choices=("eager", "compiled", "both"), default="both", help="with --model")
    parser.add_argument("--m", default="1..8192")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--b-layout", default="nk")
    parser.add_argument("--rules")
    parser.add_argument("--against", metavar="FILE.jsonl.xz", help="from `tuner db export`")
    arguments = parser.parse_args()
    of_shapes = "shapes", "dtype", "b_layout", "rules", "against"
    if not (arguments.model or arguments.shapes):
        parser.error("give shapes or --model")
    if arguments.model and any(
        getattr(arguments, name) not in ([], parser.get_default(name)) for name in of_shapes
    ):
        parser.error("--model goes only with --m and --mode")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNER_CACHE"] = folder
        try:
            for row in (measure_model if arguments.model else measure)(arguments, Path(folder)):
                print(json.dumps(row), flush=True)
        except (TunerError, OSError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
