"""Which record serves which M."""

import itertools
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.integrations.export.made_up import GPUS, at_random
from tests.runtime.host_kernel import record_of
from tests.support.schedules import mma, wgmma
from tuner.database import Status
from tuner.plan import Call, Guard, Kernel
from tuner.rules.families import FAMILIES
from tuner.runtime.choice import refusal_at
from tuner.runtime.selection import Fit, Selector, Wanted, span_at, spans_of
from tuner.workload import Gemm
from tuner.workload.columns import MAX_SIZE

SIZES = st.integers(1, 40) | st.integers(1, MAX_SIZE) | st.just(MAX_SIZE)


def at(m, time_us, first_m=None):
    status = Status.MEASURED if time_us else Status.PREDICTED
    return replace(record_of(Gemm(m, 8, 8)), time_us=time_us, first_m=first_m, status=status)


@st.composite
def families(draw):
    records = []
    for m in draw(st.lists(SIZES, min_size=1, max_size=8, unique=True)):
        time_us = draw(st.none() | st.floats(1, 1e4))
        records.append(at(m, time_us, draw(st.none() | st.integers(1, m)) if time_us else None))
    return records


def table(*records):
    return [(first, last, record.gemm.m, is_tuned) for first, last, record, is_tuned in spans_of(records)]


@given(families())
def test_spans_cover_every_m_once_whatever_the_order(records):
    spans = spans_of(records)
    assert (spans[0].first_m, spans[-1].last_m) == (1, MAX_SIZE)
    assert all(lower.last_m + 1 == upper.first_m for lower, upper in itertools.pairwise(spans))
    assert all(span_at(span.first_m, spans) is span is span_at(span.last_m, spans) for span in spans)
    assert spans == spans_of(reversed(records))


@given(families())
def test_a_record_serves_its_own_m(records):
    spans = spans_of(records)
    assert all(span_at(record.gemm.m, spans)[2:] == (record, True) for record in records)


@given(families(), SIZES)
def test_an_m_is_tuned_just_where_a_record_was_chosen_for_it(records, m):
    chosen = [record for record in records if (record.first_m or record.gemm.m) <= m <= record.gemm.m]
    span = span_at(m, spans_of(records))
    assert span.is_tuned == bool(chosen)
    assert not chosen or span.record is min(chosen, key=lambda record: record.gemm.m)


@given(families(), SIZES)
def test_only_a_neighbour_is_borrowed_and_a_prediction_only_as_a_last_resort(records, m):
    lenders = sorted(r.gemm.m for r in records if r.time_us) or sorted(r.gemm.m for r in records)
    neighbours = [each for each in lenders if each < m][-1:] + [each for each in lenders if each > m][:1]
    span = span_at(m, spans_of(records))
    assert span.is_tuned or span.record.gemm.m in neighbours


@given(families(), SIZES)
def test_every_record_gets_a_turn_the_larger_ones_first(records, m):
    offers = Selector(records, (), True).offers([Wanted(records[0].gemm.any_m, m)], records[0].gpu)
    pick, *others = dict.fromkeys(offer.span.record.gemm.m for offer in offers)
    sizes = {record.gemm.m for record in records} - {pick}
    assert pick == span_at(m, spans_of(records)).record.gemm.m
    assert others == sorted(sizes, key=lambda size: (size < m, abs(size - m)))


def test_the_smaller_record_reaches_as_far_as_its_repeats_are_faster():
    assert table(at(16, 10.0), at(1024, 45.0)) == [
        (1, 15, 16, False),
        (16, 16, 16, True),
        (17, 64, 16, False),
        (65, 1023, 1024, False),
        (1024, 1024, 1024, True),
        (1025, MAX_SIZE, 1024, False),
    ]


def test_a_sweep_gives_its_switch_points():
    assert table(at(8, 9.0, 1), at(64, 99.0, 9)) == [
        (1, 8, 8, True),
        (9, 64, 64, True),
        (65, MAX_SIZE, 64, False),
    ]
    assert table() == []


def planned(record, family, schedule):
    gemm = replace(record.gemm, n=4096, k=4096, b_layout="nk")
    return replace(record, gemm=gemm, kernel=Kernel(b"", FAMILIES[family].plan(gemm, schedule, record.gpu)))


@pytest.mark.parametrize(
    ("m", "family", "schedule", "first_m", "last_m"),
    [
        (16, "wgmma", wgmma(16, 64, 64, 4, swap=1, split_k=2), 1, 16),
        (1, "wgmma", wgmma(8, 64, 64, 4, swap=1), 1, 8),
        (1, "wgmma", wgmma(64, 64, 64, 4), 1, 16),
        (4096, "wgmma", wgmma(128, 128, 64, 4, consumers=2, cluster_m=2), 3841, 4096),
        (1000, "wgmma", wgmma(64, 64, 64, 4, stream_k=1), 961, 1008),
        (20, "mma", mma(warp_m=16, warps_m=1, split_k=2), 17, 32),
    ],
)
def test_a_record_is_tuned_for_the_m_nearby_that_need_as_many_tiles(m, family, schedule, first_m, last_m):
    assert [span for span in table(planned(at(m, 1.0), family, schedule)) if span[3]] == [
        (first_m, last_m, m, True)
    ]
    assert [span for span in table(planned(at(m, None), family, schedule)) if span[3]] == [(m, m, m, True)]


def test_a_folded_norm_is_not_tuned_for_more_rows():
    record = planned(at(2, 1.0), "wgmma", schedule := wgmma(16, 64, 64, 4))
    folded = replace(record, schedule=schedule.but(fold_norm=1))
    assert [span for span in table(folded) if span[3]] == [(1, 2, 2, True)]


def test_of_two_records_the_one_with_the_same_launch_serves_between_them():
    small, large = wgmma(16, 64, 64, 4, swap=1), wgmma(32, 64, 64, 4, swap=1)
    assert table(planned(at(9, 1.0), "wgmma", small), planned(at(64, 1.5), "wgmma", large)) == [
        (1, 16, 9, True),
        (17, 32, 64, False),
        (33, 64, 64, True),
        (65, MAX_SIZE, 64, False),
    ]


def test_guards_see_the_other_m_and_the_pitch_that_follows_from_it():
    guard = Guard((Call.a_pitch % 8).equals(0), "aligned rows")
    record = record_of(Gemm(16, 8, 8, a_layout="km", epilogue="row_scale"), [guard])
    assert [refusal_at(m, record) for m in (8, 9)] == [None, guard]
    assert refusal_at(9, record, a_pitch=16) is None


@pytest.mark.parametrize("seed", range(40))
def test_a_table_has_the_order_of_offers_at_and_between_its_switch_points(seed):
    draw = random.Random(seed)
    gemm = Gemm(1, 8, 8, constant_b=seed % 2 == 0, fast_math=seed % 3 > 0, batch_invariant=seed % 7 == 6)
    stored, gpu = list(at_random(gemm, draw)), draw.choice(GPUS)
    safe = [record for record in stored if record.status is Status.SAFE]
    selector = Selector([record for record in stored if record.status is not Status.SAFE], safe, True)
    (records, rows), first_m = selector.table(gemm, gpu), 1
    for last_m, runs in rows:
        tabled = [
            (records[place], fit)
            for fit, first, last in runs
            for place in (range(first, last + 1) or range(first, last - 1, -1))
        ]
        for m in (first_m, draw.randint(first_m, last_m), last_m):
            spans = [offer.span for offer in selector.offers([Wanted(gemm, m)], gpu)]
            assert [id(span.record) for span in spans] == [id(record) for record, _ in tabled]
            assert spans[0].is_tuned == (tabled[0][1] is Fit.TUNED)
        first_m = last_m + 1
    assert first_m == MAX_SIZE + 1


def test_a_row_does_not_grow_with_the_number_of_records():
    records = [at(m, 1.0 + m) for m in range(2, 1000, 2)]
    rows = Selector(records, (), False).table(records[0].gemm.any_m, records[0].gpu).rows
    assert len(rows) <= 2 * len(records) + 1 and max(len(row.runs) for row in rows) == 3


def test_above_the_largest_record_the_fastest_for_a_row_serves():
    small, large = at(10, 1.0), at(100, 9.0)
    promised = replace(large, gemm=replace(large.gemm, constant_b=True))
    records, rows = Selector([small, promised], (), False).table(promised.gemm.any_m, small.gpu)
    assert (rows[-1].last_m, rows[-2].last_m, records[rows[-1].runs[0].first]) == (MAX_SIZE, 100, promised)
