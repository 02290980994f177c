"""The emulator sees what would go wrong on a GPU. Each case breaks a sound wgmma kernel in one way."""

import functools
import re
from dataclasses import replace

import pytest

from tests.emulator.checks import check_source
from tests.emulator.driver import KernelFault
from tests.support.schedules import wgmma
from tuner.compiler.build import source_of
from tuner.hardware import H100
from tuner.plan import Call
from tuner.rules.wgmma.decisions import Load, Store
from tuner.workload import Gemm

GEMM = Gemm(100, 136, 400, b_layout="nk")
SCHEDULES = {
    "multicast": wgmma(64, 32, 64, 2, cluster_m=2, store_buffers=1, dependent_launch=1),
    "ping-pong": wgmma(64, 16, 64, 2, consumers=2, ping_pong=1, store=Store.PAIRS, load_b=Load.COPIES),
    "cluster-sum": wgmma(64, 32, 64, 2, cluster_k=2, store=Store.PAIRS),
}
WRONG_NUMBER = "Not equal"
# The kernel, a pattern in its CUDA, what replaces that, and the failure.
FAULTS = {
    "stage released early": ("multicast", r"(wait_group.sync.aligned) 1;", r"\1 2;", WRONG_NUMBER),
    "sums read early": ("multicast", r"(wait_group.sync.aligned) 0;", r"\1 1;", "ended before its wgmma"),
    "no wait for a load": ("multicast", r".*mbarrier_wait.*phase_ptr_1.*", "", "before griddepcontrol.wait"),
    "no wait for a free stage": ("multicast", r".*mbarrier_wait.*phase_ptr\[.*", "", "more arrivals"),
    "wrong parity": ("multicast", r"phase_ptr\[0\] = 1", "phase_ptr[0] = 0", "deadlock"),
    "too many bytes expected": (
        "multicast",
        r"byte_count_ptr\[0\] =",
        r"\g<0> 16 +",
        "(?s)deadlock.* 16 bytes",
    ),
    "too few bytes expected": ("multicast", r"byte_count_ptr\[0\] =", r"\g<0> -2048 +", "deadlock"),
    "barriers not published": ("multicast", r'"barrier.cluster.[^"]*"', '""', "not initialised"),
    "block ends before its peer": ("multicast", r"drain < 2", "drain < 0", "has ended"),
    "no proxy fence": ("multicast", r'"fence.proxy[^"]*"', '""', WRONG_NUMBER),
    "no wgmma fence": ("multicast", r'"wgmma.fence[^"]*"', '""', "without wgmma.fence"),
    "no wait for a store": ("multicast", r'"cp.async.bulk.wait[^"]*"', '""', "before a store"),
    "buffer reused early": ("multicast", r"\w+bulk_wait_group\w+\(\);(?=\s+\w+warp_sync)", "", WRONG_NUMBER),
    "wrong swizzle": ("multicast", r"1073741888", "2147483712", WRONG_NUMBER),
    "sums never cleared": ("multicast", r", step_1\);", ", 1);", WRONG_NUMBER),
    "misaligned box": ("multicast", r"\(step \* 64\)", "(step * 64 + 4)", "misaligned box"),
    "turn not handed over": ("ping-pong", r'"bar.arrive[^"]*"', '""', "(?s)deadlock.*named barrier"),
    "copies not fenced": ("ping-pong", r'"fence.proxy[^"]*"', '""', WRONG_NUMBER),
    "copies not awaited": ("ping-pong", r"cp\.async\.(\S+)\.noinc(\S+)", r"\1\2 _,", WRONG_NUMBER),
    "store past the edge": ("ping-pong", r"\(c_rows -", "(c_rows + 1 -", "write outside"),
    "inbox read early": ("cluster-sum", r".*mbarrier_wait.*, 0\);", "", "ended before a copy"),
}


@functools.cache
def sound(name):
    return source_of(GEMM, SCHEDULES[name], H100)


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_sound_kernels_pass(emulator, name):
    check_source(emulator, GEMM, sound(name))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_code(emulator, fault):
    name, pattern, wrong, failure = FAULTS[fault]
    cuda, count = re.subn(pattern, wrong, sound(name).cuda)
    assert count
    with pytest.raises((KernelFault, AssertionError), match=failure):
        check_source(emulator, GEMM, replace(sound(name), cuda=cuda))


def _with_a_map(step, name="a_map", **changes):
    arguments = tuple(replace(each, **changes) if each.name == name else each for each in step.arguments)
    return replace(step, arguments=arguments)


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        (lambda step: replace(step, shared_bytes=step.shared_bytes - 32), "outside shared memory"),
        (lambda step: replace(step, cluster=1), "outside the cluster"),
        (lambda step: _with_a_map(step, swizzle_bytes=0), WRONG_NUMBER),
        (lambda step: _with_a_map(step, sizes=(GEMM.k + 8, GEMM.m)), WRONG_NUMBER),
        (lambda step: _with_a_map(step, "a_edge_map", address=Call.a + Call.a_pitch * 2), "read outside"),
        (lambda step: _with_a_map(step, "a_edge_map", box=(64, 1)), "deadlock"),
        (lambda step: _with_a_map(step, box=(64, 512)), "a box of 1 to 256"),
    ],
)
def test_a_fault_in_the_plan(emulator, change, failure):
    source = sound("multicast")
    plan = replace(source.plan, steps=tuple(map(change, source.plan.steps)))
    with pytest.raises((KernelFault, AssertionError), match=failure):
        check_source(emulator, GEMM, replace(source, plan=plan))
