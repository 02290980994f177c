"""The pinned kernels: digests of what each workload and schedule compile to."""

import functools
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple
from unittest import mock

from tests.pins.store import Finding, Verdict, differing, digest
from tests.support.kinds import (
    CHAINS,
    FOLDED_NORMS,
    KINDS,
    NARROW_SPLITS,
    NORMS_AND_PARTS,
    QUANTISERS,
    SPLIT,
    SPLIT_NORMS,
    WHOLE,
    mma_schedules,
    wgmma_schedules,
    workload,
)
from tests.support.layers import GROUPS, LAYERS, expert_schedules
from tests.support.schedules import mma, wgmma, wgmma_early_loads, wgmma_for_any_rows, wgmma_variety
from tests.support.symmetric import SYMMETRIC, mirrored_schedules
from tuner.compiler import nvrtc
from tuner.compiler.build import source_of
from tuner.hardware import TARGETS
from tuner.plan import Schedule
from tuner.plan.storage import plan_to_json
from tuner.rules.composition import SECOND_PREFIX
from tuner.rules.families import FAMILIES
from tuner.search.safe import SAFE_SCHEDULE
from tuner.workload import Gemm

NVRTC_VERSION = metadata.version("nvidia-cuda-nvrtc")
DEFAULTS = {"mma": mma().as_dict(), "wgmma": wgmma(0, 0, 0, 0, clip_rows=0).as_dict()}
PLAIN = {
    "plain": Gemm(200, 216, 528),
    "plain-bfloat16": Gemm(200, 216, 528, "bfloat16", b_layout="nk", out_dtype="float32"),
    "plain-int8": Gemm(200, 216, 1056, "int8", b_layout="nk"),
}
ODD = {"odd": Gemm(77, 135, 521), "odd-int8": Gemm(45, 135, 1501, "int8", b_layout="nk")}


class KernelPin(NamedTuple):
    version: str  # of the family
    cuda: str
    options: str
    plan: str
    cubin: str
    nvrtc: str  # the version that made the cubin


class KernelCase(NamedTuple):
    label: str
    gemm: Gemm
    schedule: Schedule
    target: str = "h100"

    @property
    def name(self):
        return f"{self.schedule.rule}/{self.target}/{self.label}/{digest(spelled(self.schedule))[:4]}"

    @property
    def title(self):
        return f"{self.name} ({spelled(self.schedule)})"

    def shown(self):
        source = source_of(self.gemm, self.schedule, TARGETS[self.target])
        return f"{source.cuda}\n{plan_to_json(source.plan)}"

    def compare(self, stored, refreshing=False):
        """NVRTC runs only where its input differs from the pin's, since equal input gives an equal cubin."""
        gpu, old = TARGETS[self.target], stored and KernelPin(*stored)
        source = source_of(self.gemm, self.schedule, gpu)
        inputs = digest(source.cuda), digest(compile_options(gpu.arch))
        if old and inputs == (old.cuda, old.options) and (old.nvrtc == NVRTC_VERSION or not refreshing):
            binary = old.cubin, old.nvrtc
        else:
            binary = digest(nvrtc.compile_cuda(source.cuda, gpu.arch).cubin), NVRTC_VERSION
        version = str(FAMILIES[self.schedule.rule].version)
        new = KernelPin(version, *inputs, digest(plan_to_json(source.plan)), *binary)
        return Finding(*_judged(old, new), new) if old else Finding(Verdict.CHANGED, "it has no pin", new)


def _judged(old, new):
    comparable = old.nvrtc == new.nvrtc
    fields = differing(old, new, ["version", "cuda", "options", "plan", *["cubin"] * comparable])
    detail = f"differs in {', '.join(fields)}" if fields else ""
    has_other_code = "cubin" in fields if comparable else bool({"cuda", "options"} & set(fields))
    if has_other_code and int(new.version) <= int(old.version):
        remedy = "raise the family's version, so that older trials become stale"
        doubt = "" if comparable else f", unless the cubin is the same under NVRTC {old.nvrtc}"
        return Verdict.NEEDS_VERSION, f"{detail}: {remedy}{doubt}"
    if {"version", "plan"} & set(fields):
        return Verdict.CHANGED, detail
    return Verdict.SAME_CUBIN if fields else Verdict.SAME, detail


@functools.cache
def compile_options(arch):
    """The options and headers that NVRTC is given, without this machine's include path."""
    with mock.patch.object(nvrtc, "_run_nvrtc", side_effect=StopIteration) as run, suppress(StopIteration):
        nvrtc.compile_cuda("// This is never compiled, and so never cached.", arch)
    options = [each for each in run.call_args.args[1] if not each.startswith("--include-path")]
    return repr([options, nvrtc._HEADERS])


def spelled(schedule):
    """The decisions that are not defaults, so that a new decision renames no case."""
    defaults = DEFAULTS[schedule.rule]
    decisions = sorted(schedule.as_dict().items())
    usual = {name: defaults.get(name.removeprefix(SECOND_PREFIX)) for name, _ in decisions}
    return ",".join(f"{name}={int(value)}" for name, value in decisions if value != usual[name])


def kernel_cases():
    return list({case.name: case for case in (*_wgmma_cases(), *_mma_cases(), *_expert_cases())}.values())


def _kinds(*size):
    chains = {f"chain-{gemm.chain}": gemm for gemm in CHAINS}
    return {kind: workload(kind, *size) for kind in KINDS} | chains


def _wgmma_cases():
    for label, gemm in _kinds(208, 416, 1040).items():
        yield from (KernelCase(label, gemm, each) for each in wgmma_schedules(gemm, TARGETS["h100"]))
    for turn, (label, gemm) in enumerate(PLAIN.items()):
        variety = wgmma_variety(gemm.dtype)[turn :: len(PLAIN)]
        yield from (KernelCase(label, gemm, each.but(clip_rows=clip)) for each in variety for clip in (0, 1))
    for label, gemm in ODD.items():
        yield from (KernelCase(label, gemm, each) for each in wgmma_for_any_rows(gemm))
    constant = Gemm(200, 216, 1040, b_layout="nk", constant_b=True)
    yield from (KernelCase("constant-b", constant, each) for each in wgmma_early_loads())
    for number, gemm in enumerate(NORMS_AND_PARTS[:3]):
        yield KernelCase(f"norm-or-parts-{number}", gemm, wgmma(16, 64, 64, 3, swap=1))
    yield from (KernelCase(f"folded-norm-{number}", *case) for number, case in enumerate(FOLDED_NORMS))
    yield from (KernelCase(f"split-norm-{number}", *case) for number, case in enumerate(SPLIT_NORMS))
    yield from (KernelCase(f"narrow-split-{number}", *case) for number, case in enumerate(NARROW_SPLITS))
    for number, gemm in enumerate(QUANTISERS[:2]):
        yield KernelCase(f"quantiser-{number}", gemm, wgmma(16, 64, 128, 3, swap=1))
    for turn, (label, gemm) in enumerate(SYMMETRIC.items()):
        yield from (KernelCase(label, gemm, each) for each in mirrored_schedules(gemm)[turn % 4 :: 4])
    yield KernelCase("linked", CHAINS[1], wgmma(64, 64, 64, 3, split_k=2))


def _expert_cases():
    for turn, (label, gemm) in enumerate((GROUPS | LAYERS).items()):
        schedules = expert_schedules(gemm)
        yield from (
            KernelCase(label, gemm, each) for each in [schedules[turn % 2], *schedules[2 + turn % 3 :: 3]]
        )


def _mma_cases():
    for label, gemm in (_kinds(136, 208, 560) | PLAIN | ODD).items():
        for target in ("l40s" if gemm.dtype.startswith("float8") else "a100", "h100"):
            yield from (
                KernelCase(label, gemm, each, target) for each in mma_schedules(gemm, TARGETS[target])
            )
    yield KernelCase("norm-and-parts", NORMS_AND_PARTS[3], SAFE_SCHEDULE, "a100")
    large = mma(warps_n=4, warp_m=64, warp_n=64, group_m=8)
    for schedule in (large, WHOLE.but(any_pitch=1), SPLIT.but(max_alignment=4), SAFE_SCHEDULE):
        yield KernelCase("plain", PLAIN["plain"], schedule, "a100")
