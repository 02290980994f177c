import itertools
import json
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from random import Random

import pytest

from scripts.benchmarks import collect_odd_rows
from scripts.benchmarks.build_pools import build, held_out_workloads
from scripts.benchmarks.bulk_timing import (
    BuildCache,
    Log,
    kernel_class,
    random_schedules,
    rounded,
    time_in_turn,
)
from scripts.benchmarks.collect_trials import WORKLOADS, collect
from scripts.benchmarks.search_pools import FINALISTS, save, search, search_all
from scripts.benchmarks.varied_workloads import KINDS, SETS, is_held_out, varied_workloads
from tests.support.fake_jobs import MACHINE, FakeJobs, made_up_us
from tests.support.schedules import mma, wgmma
from tuner.api.model import evaluate
from tuner.compiler.build import source_of
from tuner.database import Failure, Outcome
from tuner.errors import InputError
from tuner.hardware import H100
from tuner.rules.families import FAMILIES, unsupported
from tuner.search.budget import Budget
from tuner.search.evaluation import SEARCH
from tuner.search.pools import read_pools
from tuner.search.space import Space
from tuner.workload import Gemm

GEMMS = [Gemm(16, 1088, 320), Gemm(12, 1216, 384)]


def stopping_after(count, budget, **hooks):
    calls = itertools.count(1)
    return FakeJobs(on_measure=lambda _: budget.interrupt() if next(calls) == count else None, **hooks)


def test_the_workloads_are_many_runnable_and_apart():
    training = varied_workloads(WORKLOADS, 0, lambda gemm: not is_held_out(gemm))
    pairs = {(gemm.n, gemm.k) for gemm in training}
    assert len(set(training)) >= 300
    assert len(set(map(kernel_class, training))) == len(KINDS)
    held_out = held_out_workloads(40, 0)
    assert len({(gemm.n, gemm.k) for gemm in held_out} - pairs) == 40
    assert not any(unsupported(gemm, H100, FAMILIES.values()) for gemm in training + held_out)


@pytest.mark.parametrize("kind", [1, 6, 7])
def test_workloads_of_one_class_really_share_a_kernel(kind):
    gemms = varied_workloads(2 * len(KINDS), 0, bool)[2 * kind : 2 * kind + 2]
    first, second = (Space(gemm, H100, [FAMILIES["wgmma"]]) for gemm in gemms)
    drawn = random_schedules(first, list(itertools.islice(first.seeds(), 50)), Random(0), 10)
    schedule = next(filter(second.is_legal, drawn))
    assert source_of(first.gemm, schedule, H100) == source_of(second.gemm, schedule, H100)


@pytest.mark.parametrize("columns", [{"a_prologue": "rms_norm"}, {"b_dtype": "e4m3", "quantise_a": True}])
def test_a_first_kernel_is_not_shared_with_another_k(columns):
    assert len({kernel_class(Gemm(16, 512, k, b_layout="nk", **columns)) for k in (512, 1024)}) == 2


def test_a_kernel_that_clips_b_is_shared_only_where_n_cuts_a_tile():
    cache, schedule = BuildCache(FakeJobs()), wgmma(64, 64, 64, 4)
    whole, ragged, other = (Gemm(16, n, 512, b_layout="nk") for n in (512, 520, 536))
    first = cache.build(ragged, schedule)
    assert (cache.shared_with(whole), cache.shared_with(other)) == ([], [schedule])
    assert cache.build(other, schedule) is first is not cache.build(whole, schedule)


def test_collecting_reuses_kernels_and_gives_trials_that_train(tmp_path):
    built, path = [], tmp_path / "trials.jsonl"
    assert collect(GEMMS, Log(path, MACHINE, "trial"), FakeJobs(built.append), Budget(None), 24) == 0
    pools = read_pools([path]).searched
    assert [(pool.gemm, len(pool.times_us)) for pool in pools] == [(gemm, 24) for gemm in GEMMS]
    for pool in pools:
        assert pool.times_us == {each: rounded(made_up_us(pool.gemm, each)) for each in pool.times_us}
    assert len(built) <= 36
    assert max(Counter(each for each in built if each.rule == "wgmma").values()) == 1


@pytest.mark.parametrize("name", ["quantised", "experts"])
def test_quantised_weights_and_expert_layers_give_trials_too(tmp_path, name):
    kinds, regimes = SETS[name]
    gemms = varied_workloads(len(kinds) * len(regimes), 0, bool, kinds, regimes)
    assert not any(unsupported(gemm, MACHINE.gpu, FAMILIES.values()) for gemm in gemms)
    assert (
        collect(gemms[:1], Log(path := tmp_path / "log", MACHINE, "trial"), FakeJobs(), Budget(None), 8) == 0
    )
    assert [len(pool.samples) for pool in read_pools([path]).searched] == [8]


def test_odd_rows_give_trials_of_both_families_on_no_pair_that_is_held_out(tmp_path):
    gemms, path = collect_odd_rows.odd_workloads(collect_odd_rows.WORKLOADS, 0), tmp_path / "odd.jsonl"
    assert all(gemm.k % 2 and not is_held_out(gemm) for gemm in gemms)
    assert collect_odd_rows.collect(gemms[:1], Log(path, MACHINE, "trial"), FakeJobs(), Budget(None)) == 0
    (pool,) = read_pools([path]).searched
    assert Counter(each.rule for each in pool.times_us) == {"mma": 35, "wgmma": 10}


@pytest.mark.parametrize(
    ("age", "driver", "stands"), [(0, "13.0", True), (1, "13.0", False), (0, "14.0", False)]
)
def test_a_pool_stands_only_under_the_same_versions(tmp_path, age, driver, stands):
    gemm, path = Gemm(16, 1088, 320), tmp_path / "pools.jsonl"
    log = Log(path, MACHINE, "pool_trial")
    log.environments["mma"]["generator"] -= age
    log.add_pool(gemm, [{"schedule": mma().to_json(), "time_us": 5.0}])
    assert (Log(path, replace(MACHINE, driver=driver), "pool_trial").pool_of(gemm) is not None) == stands


def test_a_trial_from_before_a_decision_counts_as_done(tmp_path):
    path, schedule = tmp_path / "trials.jsonl", wgmma(64, 64, 64, 4)
    older = replace(schedule, decisions=tuple(each for each in schedule.decisions if each[0] != "stagger"))
    Log(path, MACHINE, "trial").add_trial(GEMMS[0], older, 5.0)
    assert older != schedule and Log(path, MACHINE, "trial").times_us == {GEMMS[0]: {schedule: 5.0}}


def test_collecting_stops_with_its_budget_and_goes_on_past_a_torn_line(tmp_path):
    path, budget = tmp_path / "trials.jsonl", Budget(None)
    assert collect(GEMMS, Log(path, MACHINE, "trial"), stopping_after(5, budget), budget, 12) == 1
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:7]) + lines[7][:40])
    assert collect(GEMMS, Log(path, MACHINE, "trial"), jobs := FakeJobs(), Budget(None), 12) == 0
    assert len(jobs.measured) == 24 - 7
    assert [len(pool.times_us) for pool in read_pools([path]).searched] == [12, 12]
    assert not Log(path, replace(MACHINE, driver="14.0"), "trial").times_us


@pytest.mark.parametrize("content", [b"notes", b"m,n,k\n1,2,3\n", b"\xfd7zXZ\x00\x01"])
def test_another_file_is_refused_and_left_whole(tmp_path, content):
    (path := tmp_path / "other").write_bytes(content)
    with pytest.raises(InputError, match="plain JSON Lines"):
        Log(path, MACHINE, "trial")
    assert path.read_bytes() == content


def test_the_gpu_times_what_is_built_while_the_rest_and_the_next_workload_compile(tmp_path):
    slow, ready, following = itertools.islice(Space(GEMMS[0], H100, [FAMILIES["mma"]]).seeds(), 3)
    jobs, compiling = FakeJobs(), Future()

    def build(gemm, schedule):
        if schedule == following:
            assert jobs.measured == [ready]
            compiling.set_result(FakeJobs().build(gemm, slow).result())
        return compiling if schedule == slow else FakeJobs().build(gemm, schedule)

    jobs.build, log = build, Log(tmp_path / "log", MACHINE, "trial")
    plans = zip(GEMMS, ([slow, ready], [following]), strict=True)
    assert list(time_in_turn(plans, BuildCache(jobs), jobs, log, Budget(60), ahead=1)) == GEMMS
    assert jobs.measured == [ready, slow, following]


def test_pools_resume_drop_a_wrong_finalist_and_are_evaluated(tmp_path):
    path, output, budget, wrong = tmp_path / "pools.jsonl", tmp_path / "searched.jsonl", Budget(None), []

    def log(path=path):
        return Log(path, MACHINE, "pool_trial")

    def run(jobs, budget, path=path):
        return search_all(GEMMS, log(path), MACHINE, jobs, budget, (1, 4))

    assert build(GEMMS, log(), stopping_after(15, budget), budget, 12) > 0
    with pytest.raises(InputError, match="has no pool"):
        run(FakeJobs(), Budget(None))
    assert build(GEMMS, log(), FakeJobs(), Budget(None), 12) == 0
    rows = list(map(json.loads, path.read_text().splitlines()))
    timed = [(str(row["workload"]), str(row["schedule"])) for row in rows if row.get("time_us")]
    assert len(timed) == len(set(timed)) and not evaluate([path], print)[1].shares[SEARCH]

    def spoil_one(schedule):
        if not wrong and len(jobs.finals[-1]) >= FINALISTS and schedule not in jobs.measured:
            wrong.append(schedule)
        return Failure(Outcome.WRONG_RESULT, "planted") if schedule in wrong else None

    budget = Budget(None)
    assert run(stopping_after(2, budget), budget) == 2
    assert run(jobs := FakeJobs(on_final=spoil_one), Budget(None)) == 0
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="not an earlier file of pools"):
        save(GEMMS, log(), notes)
    save(GEMMS, log(), output)
    save(GEMMS, log(), output)
    pools = read_pools([output])
    assert not pools.searched and [pool.gemm for pool in pools.stored] == GEMMS
    assert wrong[0] not in pools.stored[0].times_us and len(pools.stored[1].times_us) >= 22
    assert set(pools.stored[1].winners.values()) <= set(jobs.finals[-1])
    assert set(evaluate([output], print)[1].shares[SEARCH]) == {1, 4}
    jobs = FakeJobs()
    assert run(jobs, Budget(None)) == 0 and not jobs.finals
    assert run(jobs, Budget(None), output) == 0 and jobs.finals


def test_a_pick_that_fails_leaves_its_pool_unfinished_and_the_others_go_on(tmp_path, capsys):
    log = Log(tmp_path / "pools.jsonl", MACHINE, "pool_trial")
    build(GEMMS, log, FakeJobs(), Budget(None), 4)

    def spoil_the_first_final(schedule):
        is_first_pool = len(jobs.finals) == 1 and schedule == pick
        return Failure(Outcome.WRONG_RESULT, "planted") if is_first_pool else None

    pick = search(GEMMS[0], 1, MACHINE, FakeJobs(), Budget(None), 0)
    jobs = FakeJobs(on_final=spoil_the_first_final)
    assert search_all(GEMMS, log, MACHINE, jobs, Budget(None), (1,)) == 1
    assert f"a winner of {GEMMS[0]} failed" in capsys.readouterr().err
    assert search_all(GEMMS, log, MACHINE, FakeJobs(), Budget(None), (1,)) == 0
