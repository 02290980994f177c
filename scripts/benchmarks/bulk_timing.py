"""What the cost model's benchmarks share: a log to resume from, and timing many pairs in a row."""

import json
import math
import sys
from collections import defaultdict, deque
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import asdict
from pathlib import Path

from tuner.api.machine import find_machine
from tuner.api.threads import running
from tuner.database import Failure, Outcome
from tuner.errors import CudaError, InputError, TunerError
from tuner.jobs import LocalJobs
from tuner.rules.wgmma.decisions import Decisions
from tuner.rules.wgmma.layout import Layout
from tuner.search.budget import Budget
from tuner.search.features import features_of
from tuner.search.pools import POOL_VERSION, stored_schedule
from tuner.workload import Gemm, byte_width

POLL_S = 0.05
WALK_STEPS = 12
LONGEST_CALL_US = 20_000  # by the estimate. Slower kernels would take most of the GPU's time


class Log:
    """JSON Lines that are written as they come. Only rows of this GPU and these versions count as done."""

    def __init__(self, path, machine, kind):
        self._path, self._kind, self.gpu = Path(path), kind, machine.gpu
        self.environments = {rule: asdict(each) for rule, each in machine.environments().items()}
        self.times_us, self.rows = defaultdict(dict), defaultdict(list)  # by workload; None for a failure
        try:
            self._path.touch()
            data = self._path.read_bytes()
            whole, _, torn = data.rpartition(b"\n")
            for line in whole.splitlines():
                self._remember(json.loads(line))
            if not b'{"kind":'.startswith(torn[:8]):
                raise ValueError("its last line is no row")
            with self._path.open("r+b") as file:  # a killed run may have left half a line
                file.truncate(len(data) - len(torn))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot go on with {path}, which must be plain JSON Lines: {error}") from error

    def add_trial(self, gemm, schedule, result):
        failed = isinstance(result, Failure)
        self.write(
            self._kind,
            gemm,
            environment=self.environments[schedule.rule],
            schedule=schedule.to_json(),
            time_us=None if failed else rounded(result),
            outcome=result.outcome if failed else Outcome.TIMED,
            detail=result.detail if failed else "",
            rules=[],
        )

    def add_pool(self, gemm, entries):
        self.write("pool", gemm, version=POOL_VERSION, environments=self.environments, entries=entries)

    def pool_of(self, gemm):
        """The entries of its last pool, if it has one."""
        return next((row["entries"] for row in reversed(self.rows[gemm]) if row["kind"] == "pool"), None)

    def write(self, kind, gemm, **fields):
        row = {"kind": kind, "workload": json.loads(gemm.key), "gpu": asdict(self.gpu), **fields}
        with self._path.open("a") as file:
            file.write(json.dumps(row, separators=(",", ":")) + "\n")
        self._remember(row)

    def _remember(self, row):
        if row["gpu"] != asdict(self.gpu):
            return
        gemm = Gemm(**row["workload"])
        if row["kind"] != self._kind:
            if row["environments"] == self.environments:
                self.rows[gemm].append(row)
        elif row["environment"] == self.environments[row["schedule"]["rule"]] and row["outcome"] != "aborted":
            self.times_us[gemm][stored_schedule(row["schedule"])] = row["time_us"]


def rounded(time_us):
    """Further digits are noise, and would be most of a compressed log."""
    return float(f"{time_us:.4g}")


def kernel_class(gemm):
    """Workloads of one class get the same wgmma kernel from a schedule, if it clips B in both or neither."""
    if gemm.is_gated or gemm.is_quantised or gemm.chain or gemm.quantise_a or gemm.is_normalised:
        return gemm
    rows = (gemm.a.columns, gemm.dtype), (gemm.b.columns, gemm.dtype), (gemm.n, gemm.out_dtype)
    alignments = (math.gcd(length * byte_width(dtype), 16) for length, dtype in rows)
    return tuple((gemm.options() | {"batch": gemm.batch > 1}).items()), *alignments


def _clips_b(gemm, schedule):
    """Only where workloads share a class can they differ in this."""
    if schedule.rule != "wgmma" or kernel_class(gemm) is gemm:
        return False
    layout = Layout(gemm, Decisions.of(schedule))
    return layout.clips(layout.b)


class BuildCache:
    """Builds each kernel once. An mma kernel has its N and K compiled in."""

    def __init__(self, jobs):
        self._jobs, self._builds = jobs, defaultdict(dict)

    def build(self, gemm, schedule):
        builds = self._builds[kernel_class(gemm) if schedule.rule == "wgmma" else gemm]
        if (key := (schedule, _clips_b(gemm, schedule))) not in builds:
            builds[key] = self._jobs.build(gemm, schedule)
        return builds[key]

    def shared_with(self, gemm):
        """Those that are built, or may yet be."""
        return [
            each
            for (each, clips_b), build in self._builds[kernel_class(gemm)].items()
            if clips_b == _clips_b(gemm, each) and not (build.done() and isinstance(build.result(), Failure))
        ]

    def cancel(self):
        for builds in self._builds.values():
            for build in builds.values():
                build.cancel()


def is_worth_timing(space, schedule):
    return (
        space.is_legal(schedule)
        and features_of(space.gemm, schedule, space.gpu).estimate_us <= LONGEST_CALL_US
    )


def random_schedules(space, seeds, random, count):
    """Ends of random walks from random seeds; fewer than `count` in a small space. Most draws are illegal."""
    found = {}
    for _ in range(4 * count):
        schedule = random.choice(seeds)
        for _ in range(WALK_STEPS):
            schedule = space.mutate(schedule, random) or schedule
        if len(found) < count and is_worth_timing(space, schedule):
            found[schedule] = None
        if len(found) == count:
            break
    return list(found)


def time_in_turn(plans, cache, jobs, log, budget, ahead):
    """Times each (workload, schedules) of `plans`, and yields each workload that is complete.

    The GPU takes one workload at a time, since changing it is slow, while `ahead` more are compiling.
    """
    plans, queue = iter(plans), deque()

    def plan_next():
        if budget.run_left_s and (plan := next(plans, None)):
            gemm, schedules = plan
            new = (each for each in schedules if each not in log.times_us[gemm])
            queue.append((gemm, {each: cache.build(gemm, each) for each in new}))
            return True
        return False

    try:
        while queue or plan_next():
            gemm, builds = queue.popleft()
            if not _time_one(gemm, builds, jobs, log, budget, lambda: len(queue) < ahead and plan_next()):
                return
            yield gemm
    finally:
        cache.cancel()


def _time_one(gemm, builds, jobs, log, budget, plan_more):
    """Whether it got through them all. Planning waits until the GPU has whatever is built."""
    timings = {}
    while (builds or timings) and budget.run_left_s:
        for schedule in [each for each, build in builds.items() if build.done()]:
            kernel = builds.pop(schedule).result()
            if isinstance(kernel, Failure):
                log.add_trial(gemm, schedule, kernel)
            else:
                timings[schedule] = jobs.measure(gemm, kernel)
        if not plan_more():
            wait([*builds.values(), *timings.values()], POLL_S, FIRST_COMPLETED)
        for schedule in [each for each, timing in timings.items() if timing.done()]:
            log.add_trial(gemm, schedule, timings.pop(schedule).result())
    for schedule, timing in [(each, timing) for each, timing in timings.items() if not timing.cancel()]:
        log.add_trial(gemm, schedule, timing.result())
    return not (builds or timings)


def note(message):
    print(message, file=sys.stderr, flush=True)


def run_on_the_gpu(parser, workloads, run):
    """`run(arguments, machine, jobs, budget)` returns how many workloads are left. Any make the status 1."""
    parser.add_argument("log", help="JSON Lines, which a later run goes on with")
    parser.add_argument(
        "--seconds", type=float, default=480, help="overrun only by the timing or the final in flight"
    )
    parser.add_argument("--workloads", type=int, default=workloads)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not (arguments.seconds > 0 and arguments.workloads > 0):
        parser.error("--seconds and --workloads must be positive")
    try:
        machine, budget = find_machine(None), Budget(arguments.seconds)
        if machine.absence:
            raise CudaError(f"this needs a GPU: {machine.absence}")
        with LocalJobs(machine.gpu) as jobs, running(budget):
            left = run(arguments, machine, jobs, budget)
    except TunerError as error:
        sys.exit(f"error: {error}")
    if left:
        sys.exit(f"{left} workloads are left; the same command goes on with them")
