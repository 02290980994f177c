"""Ranges of M, on a fake benchmark."""

import itertools
from contextlib import closing
from dataclasses import replace

import pytest

from tests.api.stored import record, store
from tests.support.fake_jobs import MACHINE, FakeJobs, made_up_us, make_run, tune
from tests.support.schedules import wgmma
from tuner.api.machine import Machine
from tuner.api.merging import merge_databases
from tuner.api.ranges import tune_ranges
from tuner.compiler.launch_variants import compiled_part
from tuner.database import Database, Failure, Outcome, best_records
from tuner.errors import CudaError
from tuner.hardware import H100, TARGETS
from tuner.measure.floor import BRIEF_S
from tuner.measure.worker import WorkerError
from tuner.plan import Schedule
from tuner.rules.families import FAMILIES, family_of
from tuner.runtime.selection import span_at, spans_of
from tuner.search.budget import Budget
from tuner.search.constraint import Constraint
from tuner.search.model import CostModel
from tuner.search.planning import PlanningProcess
from tuner.search.shipped import prior_for_searching
from tuner.search.space import Space
from tuner.search.spans import Lessons, Planner, Planning, SpanPlan, step_end
from tuner.search.sweep import anchor_effort, anchors
from tuner.workload import Gemm

pytestmark = pytest.mark.usefixtures("small_population")

GEMM = Gemm(1, 4096, 512, b_layout="nk")
SIZES = range(900, 1200)


def sweep(db, jobs, *ranges, gemm=GEMM, run=None, rules="wgmma", **settings):
    with Database(db, create=True) as database:
        return tune_ranges(run or make_run(6, rules, **settings), [gemm], ranges or [SIZES], database, jobs)


def spans(db):
    with Database(db) as database:
        return spans_of(best_records(database.records()))


def covered(results):
    return [m for result in results for m in range(result.first_m, result.gemm.m + 1)]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [(range(1, 8193), [16, 128, 1024, 8192]), (range(1, 9), [8]), (range(100, 2001), [128, 1024, 2000])],
)
def test_anchors_lie_on_one_ladder_and_at_the_end(sizes, expected):
    assert anchors(sizes) == expected


@pytest.mark.parametrize(("rules", "m", "trials"), [(None, 16, 48), (None, 1024, 16), ("mma", 1024, 128)])
def test_an_anchor_gets_fewer_trials_unless_there_is_only_mma(db, rules, m, trials):
    with Database(db, create=True) as database:
        log = make_run(rules=rules).open_log(replace(GEMM, m=m, k=4096), database)
    assert anchor_effort(log, 128).trials == trials


@pytest.mark.parametrize(("m", "end"), [(129, 1024), (1024, 1024), (1025, 2048)])
def test_a_step_ends_with_its_last_wave(m, end):
    """A wave holds 8 rows of 16 tiles."""
    space = Space(Gemm(m, 4096, 65536), replace(H100, memory_gb_per_s=10**6), [FAMILIES["wgmma"]])
    assert step_end(space, wgmma(128, 256, 64, 4, consumers=2, cluster_m=2)) == end


@pytest.mark.parametrize(("k", "lead", "tile_n"), [(4096, 1.02, 256), (4096, 1.06, 128), (64, 1.02, 128)])
def test_at_the_power_limit_a_span_gives_up_a_small_lead_for_a_larger_tile(db, monkeypatch, k, lead, tile_n):
    small, large = wgmma(128, 128, 64, 4, consumers=2), wgmma(128, 256, 64, 4, consumers=2, cluster_m=2)
    times = {small: 1.0, large: lead}
    monkeypatch.setattr(
        Planner, "plan", lambda _, first, limit, __: SpanPlan(min(first + 7, limit), [*times])
    )
    jobs = FakeJobs(on_measure=times.get, on_screen=times.get)
    span, _ = sweep(db, jobs, range(2041, 2050), gemm=replace(GEMM, k=k))
    assert span.schedule.as_dict()["tile_n"] == tile_n


@pytest.mark.parametrize("faster", [0, 1])
def test_the_fewest_rows_have_spans_in_which_the_faster_form_of_a_norm_wins(db, faster):
    def time_us(schedule):
        return 5.0 if schedule.folds_norm == faster else 6.0

    gemm = replace(GEMM, k=2048, a_prologue="rms_norm+col_scale(float16)")
    jobs = FakeJobs(on_measure=time_us, on_screen=time_us, on_final=time_us)
    results = sweep(db, jobs, range(1, 9), gemm=gemm, run=make_run(32, "wgmma"))
    found = [(each.gemm.m, each.schedule.as_dict()["fold_norm"]) for each in results]
    assert found == [(1, faster), (4, faster), (8, 0)]


def test_every_m_of_a_range_gets_a_record_that_was_checked_and_a_second_run_measures_nothing(db):
    results = sweep(db, jobs := FakeJobs(), sizes := range(900, 1600))
    assert covered(results) == list(sizes)
    assert 2 < len(results) < 18
    assert {result.schedule for result in results} <= set(itertools.chain(*jobs.finals))
    served = [span for span in spans(db) if span.is_tuned]
    assert [(span.first_m, span.last_m, span.record.schedule) for span in served] == [
        (result.first_m, result.gemm.m, result.schedule) for result in results
    ]
    assert sweep(db, again := FakeJobs(), sizes) == results
    assert (again.measured, again.finals) == ([], [])


def test_there_is_no_cliff_past_a_wave(db):
    def time_us(m, schedule):
        return made_up_us(replace(GEMM, m=m, k=4096), schedule)

    sweep(db, FakeJobs(), gemm=replace(GEMM, k=4096), run=make_run(32, "wgmma"))
    table = spans(db)
    times = [time_us(m, span_at(m, table).record.schedule) for m in SIZES]
    assert max(later / earlier for earlier, later in itertools.pairwise(times)) < 1.3
    stretched = [time_us(m, span_at(1024, table).record.schedule) for m in (1024, SIZES[-1])]
    assert stretched[1] / stretched[0] > 1.3


def test_each_record_has_the_time_of_a_brief_final_benchmark_at_its_own_m(db):
    finals = {}

    class Jobs(FakeJobs):
        def final(self, gemm, kernels, seconds):
            assert seconds < BRIEF_S
            self.on_final = lambda schedule: finals.setdefault((gemm.m, schedule), 1000.0 + len(finals))
            return super().final(gemm, kernels, seconds)

    results = sweep(db, jobs := Jobs(), gemm=replace(GEMM, k=4096))
    assert [each.time_us for each in results] == [finals[each.gemm.m, each.schedule] for each in results]
    assert len(results) > len(anchors(SIZES)) and jobs.screenings == []


@pytest.mark.parametrize(("gpu", "options"), [("a100", {}), ("h100", {"batch_invariant": True})])
def test_other_cards_and_promises_get_legal_kernels_for_every_m(db, gpu, options):
    machine, sizes = replace(MACHINE, gpu=TARGETS[gpu]), range(1, 50)
    results = sweep(db, FakeJobs(), sizes, gemm=replace(GEMM, **options), rules=None, machine=machine)
    assert (covered(results), results[0].gemm.m) == (list(sizes), 8)
    for each in results:
        assert not any(family_of(each.schedule).violations(each.gemm, each.schedule, machine.gpu))


def plans(gemm, sizes, winners=(), failed=()):
    planner = Planner(Space(gemm, H100, [FAMILIES["wgmma"]]), 128, 0)
    lessons, last = Lessons(CostModel([], 0), winners, failed), sizes.start - 1
    while last < sizes[-1]:
        yield (plan := planner.plan(last + 1, sizes[-1], lessons))
        last = plan.last_m


def test_long_calls_get_few_spans():
    """The float64 reference of each takes seconds."""
    assert len(list(plans(Gemm(1, 151936, 4096, b_layout="nk"), range(4097, 8193)))) <= 3


@pytest.mark.parametrize(("rival_us", "end"), [(1.1, 640), (1.3, 768)])
def test_a_long_step_is_cut_where_that_of_a_close_rival_ends(monkeypatch, rival_us, end):
    times = {wgmma(256, 128, 64, 4, consumers=2): 1.0, wgmma(160, 128, 64, 4, swap=1): rival_us}
    monkeypatch.setattr(Planner, "_ranked", lambda *_: times)
    assert next(plans(replace(GEMM, k=4096), range(540, 2000))).last_m == end


def test_the_seeds_are_listed_again_where_the_earlier_ones_all_need_another_wave(monkeypatch):
    tiles = {1024: wgmma(128, 256, 64, 4, consumers=2), 1056: wgmma(176, 192, 64, 3, swap=1, consumers=3)}
    monkeypatch.setattr(Space, "seeds", lambda space: iter([tiles[1024 if space.gemm.m <= 1024 else 1056]]))
    _, later = plans(replace(GEMM, k=4096), range(990, 1057))
    assert later.candidates == [tiles[1056]]


def test_a_winners_cache_hint_is_tried_on_the_tile_that_fits_another_m():
    winner = wgmma(128, 256, 64, 4, consumers=2, evict_c=1)
    (plan,) = plans(replace(GEMM, k=4096), range(1190, 1201), [winner])
    assert any(each.as_dict()["evict_c"] and each != winner for each in plan.candidates)


def test_a_winner_is_tried_at_other_m_without_a_stagger_that_would_slow_it_there():
    winner = wgmma(128, 256, 64, 4, consumers=2, stagger=4)
    (plan,) = plans(replace(GEMM, k=4096), range(1020, 1025), [winner])
    assert {each.as_dict()["stagger"] for each in plan.candidates} == {1}


def test_a_binary_that_has_failed_gets_no_trial_in_a_later_span():
    (plan,) = plans(GEMM, sizes := range(1020, 1025))
    (later,) = plans(GEMM, sizes, failed=(failed := set(map(compiled_part, plan.candidates))))
    assert later.candidates and not failed & set(map(compiled_part, later.candidates))


def test_a_process_of_its_own_plans_what_the_planner_does_and_its_death_is_not_the_gpus(monkeypatch):
    monkeypatch.undo()  # the process lists every seed
    space = Space(replace(GEMM, k=4096), H100, [FAMILIES["wgmma"]], Constraint.of({"tile_k": 64}))
    models = CostModel([], 0), CostModel([], 0, prior_for_searching(H100))
    winner = wgmma(128, 256, 64, 4, consumers=2, evict_c=1)

    def planned(planning):
        planning.begin(space, 128, 0)
        return [planning.plan(200, 210, Lessons(model, [winner], ())) for model in models]

    with closing(PlanningProcess()) as process:
        first, second = planned(process)
        assert [first, second] == planned(Planning()) and first != second
        process._worker._child.kill()
        with pytest.raises(WorkerError, match=r"planner failed.*SIGKILL"):
            planned(process)


def test_a_sweep_ends_with_its_budget(db):
    run, jobs = make_run(6, "wgmma"), FakeJobs()
    run.budget = Budget(2e6, clock=lambda: 1e6 * max(len(jobs.finals) - 3, 0))  # after the anchors' three
    *done, rest = sweep(db, jobs, range(900, 1600), run=run)
    assert (rest.status, covered([*done, rest])) == ("skipped", list(range(900, 1600)))
    assert done and len(jobs.finals) == 5


def test_single_sizes_are_searched_as_shapes_are(db):
    results = sweep(db, jobs := FakeJobs(), range(3, 4), range(700, 701))
    assert [(result.gemm.m, result.first_m) for result in results] == [(3, None), (700, None)]
    assert len(jobs.measured) == 12


def test_without_a_gpu_the_anchors_are_predicted(db):
    results = sweep(db, jobs := FakeJobs(), machine=Machine(H100, absence="none"))
    assert [(result.gemm.m, result.status) for result in results] == [
        (1024, "predicted"),
        (1199, "predicted"),
    ]
    assert jobs.measured == []


def test_a_kernel_that_is_wrong_in_a_span_never_serves(db):
    jobs, wrong = FakeJobs(), set()

    def each_new_one_is_wrong(schedule):
        if len(jobs.measured) > 12 and schedule not in jobs.measured[:-1]:
            wrong.add(schedule)
        return Failure(Outcome.WRONG_RESULT, "planted") if schedule in wrong else None

    jobs.on_measure = each_new_one_is_wrong
    results = sweep(db, jobs)
    assert wrong
    assert covered(results) == list(SIZES)
    assert {result.status for result in results} == {"measured"}
    assert not wrong & {span.record.schedule for span in spans(db)}


def test_a_winner_that_fails_at_the_end_of_its_step_gives_way_to_another(db):
    """Only there does it meet the other kinds of data."""
    jobs, wrong = FakeJobs(), []

    def first_after_the_anchors(schedule):
        if len(jobs.finals) > 2 and not wrong:  # the safe kernel has the second
            wrong.append(schedule)
        return Failure(Outcome.WRONG_RESULT, "planted") if schedule in wrong else None

    jobs.on_final = first_after_the_anchors
    results = sweep(db, jobs, range(1101, 2000), gemm=replace(GEMM, k=4096))
    assert wrong in jobs.finals
    assert {result.status for result in results} == {"measured"}
    assert covered(results) == list(range(1101, 2000))
    assert results[0].schedule not in wrong


def test_a_later_run_tries_others_where_every_candidate_failed(db):
    tune(db, [replace(GEMM, m=m) for m in anchors(SIZES)], FakeJobs(), trials=6, rules="wgmma")
    (failed,) = sweep(db, FakeJobs(on_build=lambda _: Failure(Outcome.REJECTED, "planted")))
    assert (failed.status, covered([failed])) == ("failed", list(SIZES))
    assert {result.status for result in sweep(db, FakeJobs())} == {"measured"}


def test_it_learns_from_a_record_that_lacks_the_later_decisions(db):
    tune(db, [replace(GEMM, m=1024)], FakeJobs(), trials=6, rules="wgmma")
    with Database(db) as database:
        (stored,) = database.records()
        early = {name: value for name, value in stored.schedule.as_dict().items() if name != "fused"}
        older = replace(stored, gemm=replace(GEMM, m=4000), schedule=Schedule.of("wgmma", early))
        database.replace_records(older.gemm, H100, older.status, [older])
    assert covered(sweep(db, jobs := FakeJobs(), range(900, 1025))) == list(range(900, 1025))
    assert older.schedule not in jobs.measured


@pytest.mark.parametrize(("cause", "status"), [("interrupted", "skipped"), ("the GPU failed", "failed")])
def test_a_sweep_that_stops_names_what_is_left_and_goes_on_later(db, cause, status):
    jobs, run = FakeJobs(), make_run(6, "wgmma")

    def stop(_):
        if len(jobs.measured) > 12:
            run.budget.interrupt()
            if cause != "interrupted":
                raise CudaError("planted")

    jobs.on_measure = stop
    *done, rest = sweep(db, jobs, run=run)
    assert (rest.status, covered([*done, rest])) == (status, list(SIZES))
    assert cause in rest.reason
    results = sweep(db, FakeJobs())
    assert results[: len(done)] == done
    assert ({result.status for result in results}, covered(results)) == ({"measured"}, list(SIZES))


@pytest.mark.parametrize(("trials", "is_challenged"), [(2, True), (24, False)])
def test_only_a_short_search_has_its_record_challenged_by_a_span(db, monkeypatch, trials, is_challenged):
    tune(db, [replace(GEMM, m=1024)], FakeJobs(), trials=trials, rules="wgmma")
    rival = wgmma(16, 32, 64, 2)
    monkeypatch.setattr(Planner, "plan", lambda _, first, limit, __: SpanPlan(limit, [rival]))
    jobs = FakeJobs(on_measure={rival: 1.0}.get, on_final={rival: 1.0}.get)
    (span,) = sweep(db, jobs, range(1020, 1025), run=make_run(2, "wgmma"))
    assert (span.schedule == rival) == is_challenged


def test_a_better_winner_inherits_its_span(db):
    first, *_ = sweep(db, FakeJobs())
    (better,) = tune(db, [first.gemm], FakeJobs(), trials=40)
    span = span_at(SIZES.start, spans(db))
    assert better.schedule != first.schedule and not span.record.is_burst
    assert (span.record.schedule, span.is_tuned) == (better.schedule, True)


@pytest.mark.parametrize(("burst_us", "stays"), [(100.0, "searched"), (80.0, "swept")])
@pytest.mark.parametrize("rules", ["wgmma", "mma"])
def test_a_merge_allows_for_the_sustained_time_of_a_full_search(tmp_path, rules, burst_us, stays):
    gemm, paths = replace(GEMM, m=1024, k=4096), [tmp_path / "swept", tmp_path / "searched"]
    sweep(paths[0], FakeJobs(on_final=lambda _: burst_us), range(1020, 1025), gemm=gemm, rules=rules)
    tune(paths[1], [gemm], FakeJobs(on_final=lambda _: 120.0), trials=6, rules="wgmma")
    for name, sources in (("a.db", paths), ("b.db", paths[::-1])):
        list(merge_databases(tmp_path / name, sources, pytest.fail))
        span = span_at(1020, spans(tmp_path / name))
        assert (span.record.time_us, span.is_tuned) == (burst_us if stays == "swept" else 120.0, True)


def test_a_slower_family_never_displaces_a_sweep_and_a_faster_one_does(db):
    def slow_mma():
        def time_us(schedule):
            return 1e4 if schedule.rule == "mma" else None

        return FakeJobs(on_measure=time_us, on_final=time_us)

    for rules, served in (("mma", "mma"), (None, "wgmma"), ("mma", "wgmma")):
        sweep(db, slow_mma(), rules=rules)
        table = spans(db)
        assert {span_at(m, table).record.schedule.rule for m in SIZES} == {served}


def test_another_driver_sweeps_again(db):
    sweep(db, FakeJobs())
    assert covered(sweep(db, FakeJobs(), machine=replace(MACHINE, driver="13.1"))) == list(SIZES)
    assert {span.record.environment.driver for span in spans(db)} == {"13.1"}


def test_a_stale_span_within_a_current_one_is_swept_again(db):
    older = record(replace(GEMM, m=1010), driver="12.9", first_m=1000)
    older = replace(older, kernel=FakeJobs().build(GEMM, older.schedule).result())
    store(db, older)
    tune(db, [replace(GEMM, m=1024)], FakeJobs(), trials=6, rules="wgmma")
    with Database(db) as database:
        database.set_first_m(replace(GEMM, m=1024), H100, 1000)
    assert covered(sweep(db, FakeJobs(), sizes := range(1000, 1025))) == list(sizes)
    assert {span.record.environment.driver for span in spans(db)} == {MACHINE.driver}


def test_a_stale_record_that_beats_the_favourite_becomes_current(db):
    first = sweep(db, FakeJobs())
    winners = {result.schedule for result in first}
    jobs = FakeJobs(
        on_measure=lambda each: 1e3 if each in winners else None,
        on_final=lambda each: 1.0 if each in winners else None,
    )
    machine = replace(MACHINE, driver="13.1")
    second = sweep(db, jobs, machine=machine)
    assert winners & {result.schedule for result in second}
    assert sweep(db, again := FakeJobs(), machine=machine) == second
    assert (again.measured, again.finals) == ([], [])


def test_where_m_is_a_rows_length_spans_end_aligned_but_for_the_last(db):
    results = sweep(db, FakeJobs(), gemm=replace(GEMM, a_layout="km"))
    assert covered(results) == list(SIZES)
    assert [result.gemm.m % 16 for result in results] == [0] * (len(results) - 1) + [SIZES[-1] % 16]
    assert not any(
        any(family_of(each.schedule).violations(each.gemm, each.schedule, H100)) for each in results
    )
