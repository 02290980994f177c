"""Searches with fixed decisions, on a fake benchmark."""

from dataclasses import replace
from random import Random

import pytest

import tuner
from tests.support.fake_jobs import FakeJobs, made_up_us, make_run, tune
from tuner.api.machine import Machine
from tuner.api.ranges import tune_ranges
from tuner.database import Database, Failure, Outcome, best_records
from tuner.hardware import H100
from tuner.rules.families import FAMILIES
from tuner.search.constraint import Constraint
from tuner.search.safe import SAFE_SCHEDULE
from tuner.search.space import Space
from tuner.workload import Gemm

GEMM = Gemm(64, 64, 512)
ABSENT = Machine(H100, absence="no driver")
SLOW = Constraint.of("stages=9")  # outside the searched choices of both families

USUAL_US = {"mma": 5.0, "wgmma": 5.5}  # in a tie, either record could be served


def served(db):
    with Database(db) as database:
        return {each.gemm: (each.schedule, each.first_m) for each in best_records(database.records())}


def finals_with_slow_at(slow_us):
    return FakeJobs(
        on_final=lambda schedule: slow_us if SLOW.holds_for(schedule) else USUAL_US[schedule.rule]
    )


def crawl(schedule):
    return 1e3 if SLOW.holds_for(schedule) else None


def sweep(db, jobs, **options):
    with Database(db, create=True) as database:
        run = make_run(trials=4, rules="mma", **options)
        return tune_ranges(run, [Gemm(1, 2048, 512)], [range(90, 271)], database, jobs)


@pytest.mark.parametrize(
    ("gemm", "fix", "rules"),
    [
        (GEMM, "stages=9", {"mma", "wgmma"}),
        (GEMM, "warps_m=2,max_alignment=4", {"mma"}),
        (Gemm(1, 32, 64), "ping_pong=1,swap=0", {"wgmma"}),  # needs a tile beyond this shape's choices
        (Gemm(4096, 4096, 4096), "stages=32", {"wgmma"}),  # no seed has room for it
    ],
)
def test_every_move_keeps_to_the_constraint(gemm, fix, rules):
    space, random = Space(gemm, H100, list(FAMILIES.values()), Constraint.of(fix)), Random(0)
    seeds = list(space.seeds())
    parents = random.choices([seed for seed in seeds if seed.rule == seeds[-1].rule], k=20)
    children = [space.mutate(parent, random) for parent in parents]
    children += [space.cross(parents[0], parent, random) for parent in parents]
    assert {seed.rule for seed in seeds} == rules
    assert set(children) - {None, *seeds}
    for schedule in filter(None, [*seeds, *children, *space.neighbours(seeds[0])]):
        assert Constraint.of(fix).as_dict().items() <= schedule.as_dict().items()
        assert not any(FAMILIES[schedule.rule].violations(gemm, schedule, H100))


def test_a_slower_winner_is_shown_and_displaces_nothing(db):
    (free,) = tune(db, [GEMM], finals_with_slow_at(7.0), trials=4)
    before, jobs, again = served(db), finals_with_slow_at(7.0), finals_with_slow_at(7.0)
    (fixed,) = tune(db, [GEMM], jobs, trials=4, constraint=SLOW)
    assert [each.as_dict()["stages"] for each in jobs.measured] == [9] * 4
    assert free.schedule.but(stages=9) in jobs.measured
    assert (fixed.schedule.as_dict()["stages"], fixed.time_us) == (9, 7.0)
    assert fixed.reason == "not served: the stored record takes 5.00 µs"
    assert tune(db, [GEMM], again, trials=4, constraint=SLOW) == [fixed]
    assert again.measured == []
    assert served(db) == before


@pytest.mark.parametrize("standing", [GEMM, replace(GEMM, m=70), replace(GEMM, constant_b=False, m=60)])
@pytest.mark.parametrize("slow_us", [3.0, 7.0])
def test_a_winner_is_served_only_if_it_beats_whatever_served_before(db, standing, slow_us):
    gemm = replace(GEMM, constant_b=standing.m == 60)
    tune(db, [standing], FakeJobs(), trials=2, rules="mma")
    (fixed,) = tune(db, [gemm], finals_with_slow_at(slow_us), trials=2, rules="mma", constraint=SLOW)
    assert fixed.time_us == slow_us
    assert (fixed.schedule in served(db).get(gemm, ())) == (not fixed.reason) == (slow_us < 5)


def test_a_borrowed_record_is_defended_beside_a_prediction_too(db):
    tune(db, [GEMM], FakeJobs(), machine=ABSENT, rules="mma")
    tune(db, [replace(GEMM, m=70)], FakeJobs(), trials=2, rules="mma")
    (fixed,) = tune(db, [GEMM], finals_with_slow_at(7.0), trials=2, rules="mma", constraint=SLOW)
    assert fixed.reason == "not stored: the record that already serves this shape is faster"


def test_the_next_finalists_come_up_when_only_the_standing_record_passes(db):
    tune(db, [GEMM], FakeJobs(), trials=2, rules="mma")
    jobs = FakeJobs(
        on_measure=lambda _: 10.0 * len(jobs.measured),
        on_final=lambda schedule: Failure(Outcome.WRONG_RESULT, "") if schedule == jobs.measured[0] else None,
    )
    (fixed,) = tune(db, [GEMM], jobs, trials=2, rules="mma", constraint=SLOW)
    assert fixed.schedule == jobs.measured[1]


def test_a_search_uses_up_none_of_a_freer_ones_trials(db):
    spills = FakeJobs(on_build=lambda each: each != SAFE_SCHEDULE and Failure(Outcome.REJECTED, "spills"))
    assert tune(db, [GEMM], spills, trials=4, constraint=Constraint.of("stages=7"))[0].status == "failed"
    for fix, expected in ("stages=9,split_k=2", 4), ("stages=9", 4), (None, 4), ("stages=9", 0):
        tune(db, [GEMM], jobs := FakeJobs(), trials=4, constraint=Constraint.of(fix))
        assert len(jobs.measured) == expected


def test_a_prediction_keeps_to_it_and_is_stored_only_where_there_is_no_record(db):
    (first,) = tune(db, [GEMM], FakeJobs(), machine=ABSENT, constraint=SLOW)
    assert (first.status, first.reason, served(db)[GEMM][0]) == ("predicted", "", first.schedule)
    (free,) = tune(db, [GEMM], FakeJobs(), machine=ABSENT)
    (second,) = tune(db, [GEMM], FakeJobs(), machine=ABSENT, constraint=Constraint.of("stages=11"))
    assert [each.schedule.as_dict()["stages"] for each in (first, second)] == [9, 11]
    assert second.reason.startswith("not stored")
    assert served(db)[GEMM][0] == free.schedule != first.schedule


def test_a_sweep_keeps_to_it_and_a_free_one_then_searches_every_span_again(db):
    fixed = sweep(db, finals_with_slow_at(7.0), constraint=SLOW)
    assert [each.first_m for each in fixed] == [90, *(each.gemm.m + 1 for each in fixed[:-1])]
    assert len(fixed) > 2 and fixed[-1].gemm.m == 270
    assert {schedule.as_dict()["stages"] for schedule, _ in served(db).values()} == {9}
    resumed = FakeJobs()
    assert sweep(db, resumed, constraint=SLOW) == fixed
    sweep(db, FakeJobs(on_measure=crawl, on_screen=crawl, on_final=crawl))
    sweep(db, resumed)
    assert not any(SLOW.holds_for(schedule) for schedule, _ in served(db).values())
    assert resumed.measured == []


def test_a_slower_sweep_leaves_the_standing_spans(db):
    sweep(db, FakeJobs())
    before = served(db)
    jobs = FakeJobs(on_final=crawl)
    fixed = sweep(db, jobs, constraint=SLOW)
    assert all(SLOW.holds_for(each.schedule) and each.reason and each.time_us == 1e3 for each in fixed)
    assert all(map(SLOW.holds_for, jobs.measured))
    assert served(db) == before


def test_a_shape_that_it_rules_out_is_unsupported_and_the_others_are_tuned(db):
    gemms = [GEMM, replace(GEMM, constant_b=True)]
    plain, promised = tune(db, gemms, FakeJobs(), trials=2, constraint=Constraint.of({"early_steps": 3}))
    assert (plain.status, promised.schedule.as_dict()["early_steps"]) == ("unsupported", 3)
    assert "unless B is declared constant" in plain.reason
    assert promised.time_us == made_up_us(gemms[1], promised.schedule)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"fix": "stage=4"}, "Did you mean stages.*mma has any_pitch, .*wgmma has clip_rows, "),
        ({}, {"fix": ["stages"]}, "NAME=VALUE"),
        ({}, {"fix": 4}, "NAME=VALUE"),
        ({}, {"fix": {"stages": 2.5}}, "stages must be fixed at a whole number"),
        ({}, {"fix": ["stages=3", "stages=4"]}, "fixed twice"),
        ({}, {"fix": "swap=true", "rules": "mma"}, "swap is a decision of wgmma"),
        ({}, {"fix": "swap=1,warps_m=2"}, "swap is a decision of wgmma; warps_m is a decision of mma"),
        ({}, {"fix": "swap=1", "target": "a100"}, "wgmma needs Hopper"),
        ({}, {"fix": "dependent_launch=2"}, r"wgmma: dependent_launch must be from 0 to 1 \(.*: 0, 1\)"),
        ({}, {"fix": "ping_pong=1,split_k=2"}, r"takes one tile.*choices of split_k with ping_pong=1: 1\)"),
        ({}, {"fix": "early_steps=4", "m": "1..9"}, "unless B is declared constant"),
        ({"batch_invariant": True}, {"fix": "stream_k=1"}, "batch invariance allows no split of K"),
        ({"batch_invariant": True}, {"fix": "small_instruction=1", "target": "a100"}, "batch invariance"),
    ],
)
def test_what_cannot_be_kept_is_refused_before_anything_is_written(db, columns, options, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.tune([replace(GEMM, **columns)], db, **{"target": "h100", **options})
    assert not db.exists()


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_decision_has_choices_and_refuses_nonsense(family):
    seed = next(Space(GEMM, H100, [family]).seeds())
    assert set(family.knobs(GEMM, H100)) == set(family.decisions.names())
    for name in family.decisions.names():
        assert any(family.violations(GEMM, seed.but(**{name: -1}), H100)), name
