"""Every part of both families under compute-sanitizer."""

import pickle
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.kinds import (
    CHAINS,
    FOLDED_NORMS,
    KINDS,
    NARROW_SPLITS,
    SPLIT_NORMS,
    wgmma_schedules,
    workload,
)
from tests.support.layers import GROUPS, LAYERS, expert_schedules
from tests.support.schedules import mma, wgmma_early_loads, wgmma_for_any_n, wgmma_for_any_rows, wgmma_variety
from tests.support.symmetric import SYMMETRIC, mirrored_schedules
from tuner.plan import Kernel
from tuner.workload import Gemm

pytestmark = pytest.mark.gpu

ODD = [Gemm(37, 77, 131), Gemm(37, 78, 130, b_layout="nk"), Gemm(37, 77, 131, "int8")]


@pytest.fixture(scope="module")
def cases(jobs, gpu, tmp_path_factory):
    wanted = [(gemm, mma(split_k=split, k_steps=2)) for gemm in ODD for split in (1, 2)]
    for turn, gemm in enumerate((GROUPS | LAYERS).values()):
        wanted += [(gemm, schedule) for schedule in expert_schedules(gemm, gpu)[turn % 3 :: 3]]
    if gpu.has("wgmma"):
        schedules = {
            Gemm(200, 216, 528): wgmma_variety("float16"),
            Gemm(70, 333, 400, "int8", b_layout="nk"): wgmma_for_any_n("int8"),
            Gemm(70, 216, 528, b_layout="nk", constant_b=True): wgmma_early_loads(),
            **{gemm: wgmma_for_any_rows(gemm) for gemm in ODD},
        }
        for kind, ping_pong in (("gram-addend", 0), ("gram", 1)):  # with an addend, ping-pong can spill
            mirrored = mirrored_schedules(SYMMETRIC[kind])
            schedules[SYMMETRIC[kind]] = [
                each for each in mirrored if each.as_dict()["ping_pong"] == ping_pong
            ]
        for index, gemm in enumerate([*(workload(kind, 77, 144, 528) for kind in KINDS), CHAINS[2]]):
            legal = wgmma_schedules(gemm, gpu)
            schedules[gemm] = [legal[index % len(legal)]]
        wanted += FOLDED_NORMS + SPLIT_NORMS + NARROW_SPLITS
        short = Gemm(5, 64, 1024, a_prologue="residual+row_scale", epilogue="residual")
        schedules[short] = wgmma_schedules(short, gpu)
        wanted += [(gemm, schedule) for gemm, each in schedules.items() for schedule in each]
    builds = [(gemm, jobs.build(gemm, schedule)) for gemm, schedule in wanted]
    built = [(gemm, build.result()) for gemm, build in builds]
    assert [each for _, each in built if not isinstance(each, Kernel)] == []
    path = tmp_path_factory.mktemp("sanitizer") / "cases.pickle"
    path.write_bytes(pickle.dumps(built))
    return path, len(built)


@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
def test_the_sanitizer_finds_nothing(cases, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    path, count = cases
    program = [sys.executable, "-m", "tests.gpu.launch_each", str(path)]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *program]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    if "Device not supported" in run.stdout:
        pytest.skip("compute-sanitizer cannot attach to this device")
    findings = re.sub(r"(?m)^case .*\n(?=case )", "", run.stdout)
    assert run.returncode == 0, findings[:6000] + run.stderr[-1000:]
    assert f"launched {count}" in run.stdout
