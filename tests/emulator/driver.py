"""Compiles generated CUDA for the host, and runs it as its plan says."""

import ctypes
import hashlib
import itertools
import mmap
import subprocess
from pathlib import Path

import numpy as np

from tests.emulator.launch import Index3, KernelFault, Launch
from tests.emulator.translate import to_cpp
from tuner.cache import cache_path, cached_file
from tuner.plan import evaluate

_HERE = Path(__file__).parent
_COMPILE = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", f"-I{_HERE}"]
# Fortified longjmp refuses to change stacks.
_OPTIMISE = ["-O2", "-fno-semantic-interposition", "-fno-math-errno", "-U_FORTIFY_SOURCE"]
# These make the kernel call the machine's checks. No sanitizer library is linked.
_INSTRUMENT = [
    "-fsanitize=kernel-address,signed-integer-overflow,integer-divide-by-zero",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
]
_MAP_NORESERVE = 0x4000
_POISON = 0xFF


def allocate(shape, dtype, misalignment=0):
    """Zeros, `misalignment` bytes past a page. Only the pages that are touched take memory."""
    count = int(np.prod(shape, dtype=object))
    size = count * np.dtype(dtype).itemsize + misalignment + 1
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return np.frombuffer(pages, dtype, count, misalignment).reshape(shape)


def poison(array):
    """Every float becomes a NaN."""
    array.view(np.uint8)[...] = _POISON
    return array


def call_values(a, b, c):
    (m, k), n = a.shape, c.shape[1]
    values = {"m": m, "n": n, "k": k}
    for name, matrix in zip("abc", (a, b, c), strict=True):
        values |= {name: matrix.ctypes.data, f"{name}_pitch": matrix.strides[0] // matrix.itemsize}
    return values


def unmet_guards(plan, values):
    return [guard.needs for guard in plan.guards if not evaluate(guard.condition, values)]


def every_block(grid):
    return itertools.product(*map(range, grid))


class Emulator:
    """Unless told, it has room for two to four clusters, so that persistent blocks take several tiles."""

    def __init__(self, folder, multiprocessors=None):
        self._folder, self.multiprocessors = folder, multiprocessors
        sources = map(Path.read_bytes, sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cc")]))
        self._machine_path = cached_file(
            cache_path("emulator", ".so", *sources, *_OPTIMISE),
            "the emulator",
            lambda path: _compile(_HERE / "machine.cc", *_OPTIMISE, "-o", path),
        )
        self._machine = ctypes.CDLL(str(self._machine_path))
        self._machine.add_region.argtypes = [ctypes.c_uint64, ctypes.c_uint64, ctypes.c_bool, ctypes.c_bool]
        self._machine.run_cluster.restype = ctypes.c_char_p

    def run(self, source, a, b, c, *, blocks=every_block):
        self.run_call(source, call_values(a, b, c), [a, b], c, blocks=blocks)

    def run_call(self, source, values, inputs, output, *, blocks=every_block, constants=None, further=()):
        """Runs the plan's steps, and gives the workspace as they leave it. `further` has more outputs.

        `blocks` picks from a grid of clusters. Odd ones run their warps in reverse, so that a race is lost
        whichever way it goes. Before its wait, a dependent launch may read only the inputs among `constants`.
        Behind a step that waits before it releases, it may also read all that was final before that step.
        """
        library = self._library(source.cuda)
        few = 2 * max(step.cluster for step in source.plan.steps) + 2
        values = {"multiprocessors": self.multiprocessors or few} | values
        workspace = poison(allocate(evaluate(source.plan.workspace_bytes, values), np.uint8))
        values["workspace"] = workspace.ctypes.data
        unmet = unmet_guards(source.plan, values)
        assert not unmet, f"the kernel needs {unmet}"
        constants, settled = inputs if constants is None else constants, None
        for step in source.plan.steps:
            final = constants if settled is None else [*inputs, _unchanged_start(workspace, settled)]
            self._allow(list(final), inputs, [output, *further, workspace])
            launch, before = Launch(library, step, values), workspace.copy()
            columns, *others = launch.grid
            for turn, (x, y, z) in enumerate(blocks([columns // step.cluster, *others])):
                first = Index3(x * step.cluster, y, z)
                if fault := self._machine.run_cluster(ctypes.byref(launch), first, turn % 2):
                    raise KernelFault(f"{step.entry}: {fault.decode()}")
            if not step.dependent or ctypes.c_bool.in_dll(self._machine, "holds_successor"):
                settled = before
        return workspace

    def _allow(self, constants, inputs, outputs):
        self._machine.clear_regions()
        for arrays, is_writable in (constants, False), (inputs, False), (outputs, True):
            for array in arrays:
                self._machine.add_region(array.ctypes.data, array.nbytes, is_writable, arrays is constants)

    def _library(self, cuda):
        path = self._folder / f"{hashlib.sha256(cuda.encode()).hexdigest()}.so"
        if not path.exists():
            code, unlinked = path.with_suffix(".cc"), path.with_suffix(".o")
            code.write_text(to_cpp(cuda))
            _compile(code, *_INSTRUMENT, "-c", "-o", unlinked)
            _compile(unlinked, self._machine_path, "-nostdlib", "-o", path)
        return ctypes.CDLL(str(path))


def _unchanged_start(array, earlier):
    return array[: np.append(array != earlier, True).argmax()]


def _compile(*arguments):
    result = subprocess.run([*_COMPILE, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]
