"""The next kernels are built while the GPU works. Fake jobs take no time, so these tests watch the order."""

import threading
from concurrent.futures import Future

from tests.support.fake_jobs import FakeJobs, make_run, tune
from tuner.api.ranges import tune_ranges
from tuner.api.run import Listener
from tuner.database import Database
from tuner.database.rows import CHECKED_M
from tuner.search import scheduler
from tuner.search.driver import BATCH, BRIEF_TRIALS
from tuner.workload import Gemm

WAIT_S = 60  # only ever reached by a failure


class Watched(FakeJobs, Listener):
    """Logs the jobs, but for the safe kernel's, and the start of each pass."""

    def __init__(self):
        super().__init__()
        self.events, self.changed = [], threading.Condition()

    def log(self, kind, gemm):
        with self.changed:
            self.events += [(kind, gemm)] * (gemm is None or gemm.m != CHECKED_M)
            self.changed.notify_all()

    def began(self, title, _):
        self.log(title, None)

    def build(self, gemm, schedule):
        self.log("build", gemm)
        return super().build(gemm, schedule)

    def measure(self, gemm, kernel):
        self.log("trial", gemm)
        return super().measure(gemm, kernel)

    def final(self, gemm, kernels, seconds):
        self.log("final", gemm)
        return super().final(gemm, kernels, seconds)


def test_a_slow_build_holds_up_no_other_candidate(db):
    class SlowFirstBuild(Watched):
        slow = None

        def build(self, gemm, schedule):
            built = super().build(gemm, schedule)
            if self.slow is None and gemm.m != CHECKED_M:
                self.slow, self.kernel = Future(), built.result()
                return self.slow
            return built

        def measure(self, gemm, kernel):
            if len(self.measured) == 22:
                self.slow.set_result(self.kernel)
            return super().measure(gemm, kernel)

    tune(db, [Gemm(64, 256, 256)], jobs := SlowFirstBuild(), trials=24, rules="mma", budget_s=WAIT_S)
    kinds = [kind for kind, _ in jobs.events]
    assert (kinds.index("trial"), kinds.count("trial")) == (jobs.build_slots + BATCH, 24)


def test_the_next_shapes_are_ranked_and_built_while_the_gpu_is_busy(db):
    gemms = [Gemm(64, 256, k) for k in (640, 512, 384, 256)]

    class BusyGpu(Watched):
        def measure(self, gemm, kernel):
            following = gemms[gemms.index(gemm) + 1 :][:2]
            with self.changed:
                assert self.changed.wait_for(
                    lambda: all(self.events.count(("build", each)) == BRIEF_TRIALS for each in following),
                    WAIT_S,
                )
            return super().measure(gemm, kernel)

    tune(db, gemms, jobs := BusyGpu(), trials=BRIEF_TRIALS, rules="mma", budget_s=1e6)
    assert [gemm for kind, gemm in jobs.events if kind == "final"] == gemms


def test_shared_winners_are_built_before_the_first_is_timed(db, monkeypatch):
    monkeypatch.setattr(scheduler, "LONG_LIST", 6)
    monkeypatch.setattr(scheduler, "ESTIMATE_MARGIN", 100)
    jobs, run = Watched(), make_run(12, "mma")
    times_us = {}  # each new schedule is the fastest, so the full search's winner is new to the others
    jobs.on_measure = jobs.on_final = lambda schedule: times_us.setdefault(schedule, 100 - len(times_us))
    run.listener = jobs
    tune(db, [Gemm(m, 256, 256) for m in range(52, 66, 2)], jobs, run)  # any one's tiles suit all
    kinds = [kind for kind, _ in jobs.events]
    last_pass = kinds[kinds.index("Shared winners") + 1 :]
    assert last_pass.index("trial") == jobs.build_slots + 1


def test_a_sweep_builds_its_next_spans_before_a_final_benchmark(db):
    with Database(db, create=True) as database:
        run, gemm = make_run(6, "wgmma"), Gemm(1, 4096, 512, b_layout="nk")
        *spans, last = tune_ranges(run, [gemm], [range(1101, 1600)], database, jobs := Watched())
    for span in spans:
        before = jobs.events[: jobs.events.index(("final", span.gemm))]
        later = {each for kind, each in before if kind == "build" and span.gemm.m < each.m < last.gemm.m}
        assert later or span is spans[-1]
    assert len(spans) > 1
