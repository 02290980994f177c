"""The correctness gate: nothing is timed until it has passed."""

import struct
from contextlib import ExitStack

from tuner.database import Failure, Outcome
from tuner.errors import CudaError
from tuner.measure.contender import Contender, Operands
from tuner.measure.data import Data, distribution, tolerance
from tuner.measure.harness import Harness
from tuner.workload import Gemm, byte_width

GUARD_BYTES = 2**20
POISON = 0xFF  # NaN in every floating-point type, and −1 in the integers


class Guarded:
    """Device memory between two guard bands, all of it poisoned at first."""

    def __init__(self, harness: Harness, byte_count: int, owner: ExitStack) -> None:
        self._harness, self._byte_count = harness, byte_count
        self._whole_bytes = byte_count + 2 * GUARD_BYTES
        self._start = harness.device.allocate(self._whole_bytes, owner)
        self.address = self._start + GUARD_BYTES
        self.poison()

    def poison(self) -> None:
        self._harness.device.fill_bytes(self._start, self._whole_bytes, POISON)

    def stray_bytes(self) -> int:
        bands = self._start, self.address + self._byte_count
        return sum(self._harness.count_other_bytes(band, GUARD_BYTES, POISON) for band in bands)

    def checksum(self) -> int:
        return self._harness.checksum(self._start, self._whole_bytes)


class Gate:
    def __init__(self, harness: Harness, gemm: Gemm, owner: ExitStack) -> None:
        self._harness, self._gemm = harness, gemm
        self._a, self._b, self._c = (
            Guarded(harness, size, owner) for size in (gemm.a_bytes, gemm.b_bytes, gemm.c_bytes)
        )
        self._expected = harness.device.allocate(8 * gemm.m * gemm.n, owner)
        self._data: Data | None = None
        self._input_checksums = (0, 0)

    @staticmethod
    def bytes_needed(gemm: Gemm) -> int:
        return gemm.bytes_moved + 8 * gemm.m * gemm.n + 6 * GUARD_BYTES

    def use(self, data: Data) -> None:
        """Fills the inputs and computes their product, unless they hold that data already."""
        if data is self._data:
            return
        gemm, source = self._gemm, distribution(self._gemm, data)
        seed = 2 * list(Data).index(data)
        self._harness.fill(self._a.address, gemm.m * gemm.k, gemm.dtype, source, seed + 1)
        self._harness.fill(self._b.address, gemm.k * gemm.n, gemm.dtype, source, seed + 2)
        self._harness.reference(gemm, self._a.address, self._b.address, self._expected)
        self._data, self._input_checksums = data, (self._a.checksum(), self._b.checksum())

    def check(self, contender: Contender, data: Data, runs: int = 1) -> Failure | None:
        """Every run must be right, write nowhere else, and give the same bits. A fault raises CudaError."""
        self.use(data)
        with ExitStack() as owner:
            workspace = Guarded(self._harness, contender.workspace_bytes, owner)
            results = set()
            for _ in range(runs):
                if failure := self._run(contender, workspace) or self._stray(workspace) or self._wrong(data):
                    return failure
                results.add(self._c.checksum() if runs > 1 else 0)
        if len(results) > 1:
            return Failure(
                Outcome.WRONG_RESULT, f"{runs} runs on {data.value} gave {len(results)} different results"
            )
        return None

    def _run(self, contender: Contender, workspace: Guarded) -> Failure | None:
        self._c.poison()
        workspace.poison()
        try:
            contender.launch(Operands(self._a.address, self._b.address, self._c.address, workspace.address))
        except CudaError as error:
            self._harness.device.synchronize()  # raises if the refusal came from a fault
            return Failure(Outcome.LAUNCH_FAILED, str(error))
        self._harness.device.synchronize()
        return None

    def _stray(self, workspace: Guarded) -> Failure | None:
        for name, memory in (("output", self._c), ("workspace", workspace)):
            if count := memory.stray_bytes():
                return Failure(Outcome.OUT_OF_BOUNDS, f"changed {count} bytes outside the {name}")
        if (self._a.checksum(), self._b.checksum()) != self._input_checksums:
            return Failure(Outcome.OUT_OF_BOUNDS, "wrote in or around an input")
        return None

    def _wrong(self, data: Data) -> Failure | None:
        gemm, read = self._gemm, self._harness.device.read
        misses, first = self._harness.compare(gemm, self._c.address, self._expected, tolerance(gemm, data))
        if not misses:
            return None
        size = byte_width(gemm.out_dtype)
        found = _decode(read(self._c.address + first * size, size), gemm.out_dtype)
        (wanted,) = struct.unpack("d", read(self._expected + first * 8, 8))
        example = f"C{list(divmod(first, gemm.n))} is {found:.9g}, not {wanted:.9g}"
        return Failure(
            Outcome.WRONG_RESULT,
            f"{misses} of {gemm.m * gemm.n} elements are wrong on {data.value}; {example}",
        )


def _decode(element: bytes, dtype: str) -> float:
    if dtype == "bfloat16":
        return _decode(b"\0\0" + element, "float32")
    return struct.unpack({"float16": "<e", "float32": "<f", "int32": "<i"}[dtype], element)[0]
