import re
from dataclasses import replace

import pytest

from tests.support.schedules import wgmma, wgmma_early_loads, wgmma_for_any_rows, wgmma_variety
from tuner.compiler.build import build, source_of
from tuner.compiler.cubin import register_counts
from tuner.compiler.nvrtc import compile_cuda
from tuner.hardware import H100
from tuner.plan import Kernel, Schedule
from tuner.rules.wgmma import WGMMA
from tuner.rules.wgmma.decisions import Decisions, Load
from tuner.workload import Gemm

GEMM = Gemm(1024, 1024, 1024)
KINDS = [
    (Gemm(64, 64, 512), "k16.f32.f16.f16"),
    (Gemm(64, 64, 512, "bfloat16", b_layout="nk", out_dtype="float32"), "k16.f32.bf16.bf16"),
    (Gemm(64, 64, 512, "int8", b_layout="nk"), "k32.s32.s8.s8"),
]


@pytest.mark.parametrize("index", range(len(wgmma_variety("float16"))))
def test_each_part_compiles_cleanly_within_its_register_estimate(index):
    gemm, types = KINDS[index % len(KINDS)]
    schedule = wgmma_variety(gemm.dtype)[index]
    source = source_of(gemm, schedule, H100)
    binary = compile_cuda(source.cuda, H100.arch)
    assert f"m64n{Decisions.of(schedule).columns}{types}" in source.cuda
    assert (binary.spilled_bytes, binary.slowdowns) == (0, [])
    registers = max(register_counts(binary.cubin).values())
    assert registers <= WGMMA.footprint(gemm, schedule, H100).registers


@pytest.mark.parametrize(("width", "producer", "consumer"), [(192, 40, 232), (208, 24, 240)])
def test_only_the_widest_tiles_take_more_of_the_producers_registers(width, producer, consumer):
    cuda = source_of(GEMM, wgmma(256, width, 64, 3, consumers=2), H100).cuda
    assert re.findall(r"setmaxnreg\.(\w+)\S* (\d+)", cuda) == [("dec", str(producer)), ("inc", str(consumer))]


@pytest.mark.parametrize(
    ("columns", "decisions"),
    [({"batch": 2}, {}), ({"epilogue": "gelu"}, {}), ({}, {"stream_k": 1}), ({}, {"load_a": Load.COPIES})],
)
def test_the_widest_tiles_have_no_registers_for_other_work(columns, decisions):
    gemm, schedule = replace(GEMM, **columns), wgmma(256, 208, 64, 3, consumers=2, **decisions)
    assert "registers a thread" in "".join(WGMMA.violations(gemm, schedule, H100))


def test_sizes_and_launch_decisions_do_not_change_the_binary():
    first = source_of(GEMM, wgmma(64, 64, 64, 4), H100)
    switches = dict.fromkeys(("dependent_launch", "late_release", "group_columns", "evict_a", "evict_c"), 1)
    second = source_of(Gemm(7, 8, 4104), wgmma(64, 64, 64, 4, group_m=2, promotion=128, **switches), H100)
    assert first.cuda == second.cuda
    assert first.plan != second.plan


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (wgmma(96, 64, 64, 4), "tile_m must be"),
        (wgmma(64, 64, 64, 4, consumers=2), "multiple of 64 rows"),
        (wgmma(64, 64, 64, 4, ping_pong=1), "ping-pong needs two"),
        (wgmma(64, 272, 64, 2), "tile_n must be"),
        (wgmma(64, 64, 48, 4), "tile_k must span"),
        (wgmma(64, 16, 512, 2), "TMA box"),
        (wgmma(64, 64, 64, 1), "stages must be"),
        (wgmma(64, 64, 64, 4, cluster_m=4, cluster_n=4), "cluster must be"),
        (wgmma(64, 48, 64, 4, cluster_k=4), "for each block that splits K"),
        (wgmma(64, 64, 64, 4, cluster_k=2, cluster_m=2), "not both"),
        (wgmma(64, 64, 64, 4, split_k=2, consumers=2, ping_pong=1), "takes one tile"),
        (wgmma(128, 256, 64, 2, consumers=2, cluster_k=2), "stages are too small"),
        (wgmma(64, 72, 64, 4), "B's tile must span"),
        (wgmma(24, 48, 64, 4, swap=1), "tile_n must be one of"),
        (wgmma(64, 64, 64, 4, swap=1, store=2), "store from registers"),
        (wgmma(64, 64, 64, 4, stream_k=1, residents=0), "stream-K needs persistent"),
        (wgmma(64, 64, 64, 4, defer_store=1, store=1), "deferred store needs persistent"),
        (wgmma(128, 256, 256, 2, defer_store=1), "for each of its 8 pieces"),
        (wgmma(64, 64, 64, 4, load_a=Load.COPIES, cluster_m=2), "cannot share"),
        (wgmma(64, 64, 64, 4, early_steps=2), "unless B is declared constant"),
        (wgmma(64, 64, 64, 4, evict_a=3), "evict_a must be from 0 to 2"),
        (wgmma(64, 64, 64, 4, stagger=0), "stagger must be from 1 to 16"),
        (wgmma(64, 64, 64, 4, promotion=32), "promotion must be"),
        (wgmma(64, 64, 64, 8, residents=2), "does not hold 2"),
        (wgmma(256, 256, 64, 2, consumers=2), "registers a thread"),
        (wgmma(192, 224, 64, 3, consumers=3), "that a thread starts with"),
        (wgmma(128, 256, 64, 5, consumers=2), "shared memory"),
    ],
)
def test_illegal_schedules_give_their_reason(schedule, reason):
    assert reason in "; ".join(WGMMA.violations(GEMM, schedule, H100))


def test_odd_rows_of_the_output_take_only_the_stores_that_can_write_them():
    gemm = Gemm(64, 63, 64, b_layout="nk")
    stores = [wgmma(64, 64, 64, 2, store=store) for store in (0, 1, 2)] + [wgmma(64, 64, 64, 2, split_k=2)]
    assert [not any(WGMMA.violations(gemm, schedule, H100)) for schedule in stores] == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("gemm", "loads"),
    [
        (Gemm(64, 64, 64), "TMA COPIES REPACKED"),
        (Gemm(64, 66, 64), "COPIES REPACKED"),
        (Gemm(64, 65, 64), "REPACKED"),
        (Gemm(64, 65, 64, b_layout="nk"), "TMA COPIES REPACKED"),
        (Gemm(64, 64, 64, "int8"), "REPACKED"),
    ],
    ids=str,
)
def test_b_takes_only_the_loaders_that_its_rows_allow(gemm, loads):
    schedules = {load.name: wgmma(64, 32, 128, 2, store=2, load_b=load) for load in Load}
    legal = [name for name, schedule in schedules.items() if not any(WGMMA.violations(gemm, schedule, H100))]
    assert legal == loads.split()


@pytest.mark.parametrize("gemm", [Gemm(37, 77, 131), Gemm(37, 78, 130), Gemm(37, 77, 131, "int8")], ids=str)
def test_each_loader_compiles_cleanly(gemm):
    for schedule in wgmma_for_any_rows(gemm)[:2]:
        assert isinstance(build(gemm, schedule, H100), Kernel)


def test_only_a_promise_brings_early_loads_into_the_search():
    def early_steps(gemm):
        return {*WGMMA.knobs(gemm, H100)["early_steps"]} | {
            seed.as_dict()["early_steps"] for seed in WGMMA.seeds(gemm, H100)
        }

    promised = Gemm(16, 4096, 4096, b_layout="nk", constant_b=True)
    assert early_steps(Gemm(16, 4096, 4096, b_layout="nk")) == {0} < early_steps(promised)
    assert isinstance(build(promised, wgmma_early_loads()[1], H100), Kernel)


DECODE = Gemm(16, 4096, 4096, b_layout="nk")
IN_ORDER = [
    replace(DECODE, batch_invariant=True),
    replace(DECODE, a_prologue="col_scale"),
    Gemm(16, 8192, 8192, b_layout="nk", b_dtype="int8"),
]


@pytest.mark.parametrize(
    ("gemm", "stagger"),
    [
        (DECODE, 4),
        (Gemm(128, 4096, 8192, "int8", b_layout="nk"), 2),
        (replace(DECODE, k=14336), 1),
        (replace(DECODE, b_layout="kn"), 1),
        (replace(DECODE, m=512), 1),
        (replace(DECODE, n=256), 1),
        *((gemm, 1) for gemm in IN_ORDER),
    ],
    ids=str,
)
def test_a_stagger_is_searched_where_blocks_would_crowd_the_memory(gemm, stagger):
    seeds = map(Decisions.of, WGMMA.seeds(gemm, H100))
    assert {(d.slices > 1, d.stagger) for d in seeds} - {(True, 1)} == {(False, stagger)}
    assert WGMMA.knobs(gemm, H100)["stagger"] == ((1, 2, 4, 8) if stagger > 1 else (1,))


@pytest.mark.parametrize("gemm", IN_ORDER, ids=str)
def test_no_stagger_is_legal_where_the_order_of_k_matters(gemm):
    seed = next(each for each in WGMMA.seeds(gemm, H100) if not any(WGMMA.violations(gemm, each, H100)))
    assert "changes the order of K" in "".join(WGMMA.violations(gemm, seed.but(stagger=2), H100))


@pytest.mark.parametrize(
    ("gemm", "fitted"),
    [
        (Gemm(577, 4096, 1024), {"tile_m": 152, "tile_n": 128, "swap": 1}),
        (Gemm(256, 7168, 2048, b_layout="nk"), {"tile_m": 128, "tile_n": 112, "swap": 0}),
        (Gemm(1650, 4096, 2048), {"tile_m": 208, "tile_n": 256, "swap": 1}),
        (Gemm(3, 8448, 2048), {"tile_m": 8, "tile_n": 64, "swap": 1}),
    ],
    ids=str,
)
def test_the_seeds_hold_the_tile_that_just_fills_one_wave(gemm, fitted):
    assert any(fitted.items() <= seed.as_dict().items() for seed in WGMMA.seeds(gemm, H100))


def test_the_widest_tiles_displace_no_seed(monkeypatch):
    gemm = Gemm(3300, 4096, 4096, b_layout="nk", epilogue="bias+gelu")
    offered = set(WGMMA.seeds(gemm, H100))
    monkeypatch.setattr("tuner.rules.wgmma.seeds.WIDEST_COLUMNS", ())
    assert set(WGMMA.seeds(gemm, H100)) < offered


def test_a_schedule_stored_before_a_decision_existed_gets_its_default():
    older = Schedule.of("wgmma", {"tile_m": 64, "tile_n": 32, "tile_k": 64, "stages": 4})
    assert WGMMA.completed(older) == wgmma(
        64, 32, 64, 4, cluster_k=1, split_k=1, residents=1, store=0, clip_rows=0
    )


def test_changed_decisions_equal_those_that_are_made_anew():
    first = Decisions(128, 64, 64, 4)
    assert {first.but(stages=2, swap=1), first} == {
        Decisions(128, 64, 64, 2, swap=1),
        Decisions(128, 64, 64, 4),
    }
    with pytest.raises(TypeError, match=r"wgmma has no decision stage$"):
        first.but(stage=2)


def test_the_trace_holds_every_decision():
    schedule = wgmma(64, 64, 64, 9)
    trace = WGMMA.trace(GEMM, schedule, H100)
    samples = [inst for inst in trace.insts if inst.kind.name == "SampleCategorical"]
    values = [int(inst.attrs[0][int(trace.get_decision(inst))]) for inst in samples]
    names = [
        str(inst.attrs[0]).removeprefix("wgmma.") for inst in trace.insts if inst.kind.name == "Annotate"
    ]
    assert dict(zip(names, values, strict=True)) == schedule.as_dict()
