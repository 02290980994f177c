"""Runs a list's GEMMs in order, with us and with cuBLASLt's default, to check the report's headline.

    scripts/tune-gemm llm --db llm.db
    scripts/bench headline llm --count 32 --db llm.db
    scripts/bench headline my-model --m 1,16,128,512,4096 --db model.db

All other arguments go to `tuner report`, which runs first, without CUTLASS. Then the calls of each M are
captured as one graph, each behind an addition of PyTorch's, with every shape's calls spread evenly. Both
sides take turns of continuous load, and the time of the additions alone is subtracted. Our side is routed as
in PyTorch, so the default also runs what is untuned or slower there. Give real counts, since the weights of
a short pass stay in the L2.

It prints a line for each M and for each phase. Where the default is a stand-in, its allowance is added as in
the report, and is not measured. The exit status is 3 if a phase differs by more than 2 points.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from scripts.benchmarks.launch_once import assigned
from scripts.benchmarks.lists import TUNER
from scripts.benchmarks.runs import TOO_SLOW
from tuner.database import DEFAULT_PATH
from tuner.errors import InputError, TunerError
from tuner.measure.benchmark import Benchmark, Copies
from tuner.measure.contender import WORKSPACE, Contender
from tuner.measure.driver import Device
from tuner.measure.harness import Harness
from tuner.report.baselines.assignment import allowance_us, for_cublaslt
from tuner.report.comparison import Role
from tuner.report.pick import Guest
from tuner.report.present import gain
from tuner.report.present.files import read_report
from tuner.report.routing import Routing
from tuner.report.while_tuning import LibraryDefault
from tuner.runtime.devices import gpu_at
from tuner.workload import Gemm

MOST_POINTS = 2.0
MOST_CALLS = 20_000  # at one M
ROUNDS, TURN_S = 4, 0.6
# A pass rotates its own operands. These are for `Benchmark`, and so large that a graph holds few passes.
UNUSED = Gemm(8192, 8192, 8192)


class Step(NamedTuple):
    """One shape's part in a pass."""

    contender: Contender
    copies: Copies
    count: int
    allowance_us: float = 0.0


def addition_of_pytorch(device):
    """Returns a function that enqueues a residual sum of a decode step's size."""
    import torch

    stream, x = torch.cuda.ExternalStream(device.stream), torch.zeros(16, 4096, device="cuda").bfloat16()
    x.add_(x)  # loads the kernel
    torch.cuda.synchronize()

    def add():
        with torch.cuda.stream(stream):
            x.add_(x)

    return add


class Pass:
    """All the calls at one M, as one contender. With `is_bare`, only the kernels between them run."""

    def __init__(self, between, steps, is_bare=False):
        self._between, self._steps, self._is_bare, self._made = between, steps, is_bare, Counter()
        self.workspace_bytes = max(step.contender.workspace_bytes for step in steps)
        self.allowance_us = sum(step.count * step.allowance_us for step in steps)
        places = (
            (call / step.count, index) for index, step in enumerate(steps) for call in range(step.count)
        )
        self._order = [index for _, index in sorted(places)]

    def launch(self, addresses):
        for index in self._order:
            self._between()
            if not self._is_bare:
                step, self._made[index] = self._steps[index], self._made[index] + 1
                step.contender.launch(step.copies.addresses(self._made[index], addresses[WORKSPACE]))


def steps_of(harness, routing, row, owner):
    """A shape's step today, and with tuner."""
    gemm, gpu, entry = row.gemm, harness.gpu, row.entries.get(Role.CUBLASLT_DEFAULT)
    if gain.call_of(row).route in (gain.Route.UNCOMPARED, gain.Route.UNSUPPORTED):
        raise InputError(f"{gemm} has no time for cuBLASLt's default on the same work; leave it out")
    theirs = assigned(Role.CUBLASLT_DEFAULT, gemm, entry) if entry else for_cublaslt(gemm)[0].gemm
    default, copies = LibraryDefault(theirs).load(gpu, harness.device, owner), Copies(harness, theirs, owner)
    today = Step(default, copies, gemm.count, allowance_us(gemm, theirs, gpu))
    if isinstance(record := routing.route(gemm), str):
        return today, today
    ours = Guest(record.kernel, gemm).load(gpu, harness.device, owner)
    return today, Step(ours, copies if theirs == gemm else Copies(harness, gemm, owner), gemm.count)


def timed_pass(harness, benchmark, routing, rows):
    """The GEMMs' time in µs today, and with tuner."""
    with ExitStack() as owner:
        today, tuned = zip(*(steps_of(harness, routing, row, owner) for row in rows), strict=True)
        between = addition_of_pytorch(harness.device)
        passes = Pass(between, today), Pass(between, tuned), Pass(between, today, is_bare=True)
        *whole_us, bare_us = map(statistics.median, benchmark.sustained(passes, ROUNDS, TURN_S))
    return [time_us - bare_us + each.allowance_us for time_us, each in zip(whole_us, passes, strict=False)]


def compared(today_us, tuned_us, headline, unlisted_share):
    measured = (1 - tuned_us / today_us) * (1 - unlisted_share)
    points = None if headline is None else 100 * (headline - measured)
    return {
        "today_us": today_us,
        "tuner_us": tuned_us,
        "measured": measured,
        "headline": headline,
        "points": points,
    }


def lines(harness, routing, comparisons, unlisted_share):
    terms = gain.terms(comparisons)
    by_m = dict(sorted(gain.grouped(terms, lambda term: term.m).items()))
    for m, own in by_m.items():
        if any(
            term.row.gemm.m != gain.m_in_pass(term.row, m) and term.row.status == "measured" for term in own
        ):
            raise InputError(f"not every layer has a row at M = {m}; give --m single sizes, such as 1,16,512")
        if sum(term.row.gemm.count for term in own) > MOST_CALLS:
            raise InputError(f"M = {m} has more than {MOST_CALLS:,} calls; divide the list's counts")
    sums = {}
    with ExitStack() as owner:
        benchmark = Benchmark(harness, UNUSED, owner)
        for m, own in by_m.items():
            rows = [
                replace(each.row, gemm=replace(each.row.gemm, m=gain.m_in_pass(each.row, m))) for each in own
            ]
            times_us = timed_pass(harness, benchmark, routing, rows)
            yield {"m": m, **compared(*times_us, gain.total(own, unlisted_share).saved_share, unlisted_share)}
            weight = own[0].calls / own[0].row.gemm.count
            sums.setdefault(gain.phase_of(m), []).append([weight * each for each in times_us])
    for name, phase in gain.phases(terms, unlisted_share).items():
        times_us = map(sum, zip(*sums[name], strict=True))
        yield {"phase": name, **compared(*times_us, phase.gain.saved_share, unlisted_share)}


def reported(arguments, db):
    """Runs the report. Its exit status is 1 for untuned shapes too, which count here."""
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder, "report.jsonl")).open("wb") as file:
        command = [*TUNER, "report", *arguments, "--db", db, "--no-cutlass", "--json"]
        if subprocess.call(command, stdout=file) not in (0, 1) or not path.stat().st_size:
            raise InputError("the report failed")
        return read_report(path)


def run(arguments, db):
    gpu = gpu_at(0)
    comparisons, unlisted_share = reported(arguments, db)
    status, routing = 0, Routing(db, gpu)
    for line in lines(Harness(Device(0), gpu), routing, comparisons, unlisted_share):
        print(json.dumps(line), flush=True)
        if "phase" in line and (line["points"] is None or abs(line["points"]) > MOST_POINTS):
            status = TOO_SLOW
    return status


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--db", default=str(DEFAULT_PATH))
    options, arguments = parser.parse_known_args()
    try:
        return run(arguments, options.db)
    except TunerError as error:
        return f"error: {error}"


if __name__ == "__main__":
    sys.exit(main())
