"""The least and the most that each element of a right output can be, worked out on the device."""

import array
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from typing import NamedTuple

from tuner.measure.contender import Addresses
from tuner.measure.data import Data, is_bare_product, operand_dtype
from tuner.measure.harness import THREADS, Harness, packed
from tuner.measure.program import NO_MATRIX, Matrix, Step, dense, program
from tuner.measure.routes import checked_routing
from tuner.measure.tolerance import Tolerance, chained_tolerance, tolerance
from tuner.plan import ceil_div
from tuner.workload import CHAINED, A, B, C, Gemm, Operand, Role, byte_width, packing, scaling
from tuner.workload.formula import FLOAT, INTEGER, Node, apply, element, mean_square
from tuner.workload.operand import A_RMS, NEXT_A, NEXT_RMS, RMS_GROUP

BAND_ELEMENTS = 2**24  # of the sums that are held at a time
_TILE_ROWS, _TILE_COLUMNS = 64, 128  # of a block's tile in `multiply`
_INTERVAL_BYTES, _STRIP_BYTES = 24, 24
_VALUES_BYTES = 2**25  # for the intervals of a formula's steps, few enough to stay in the L2
_MIDDLE, _SQUARE, _MAGNITUDE, _RADIUS = range(4)  # `Part`
_WHOLE, _SCALED = "all of ", "scaled "
_NO_SUMS = (0, 0, 0, 0, *astuple(Tolerance()))


class _Band(NamedTuple):
    first_product: int
    products: int
    first_row: int
    rows: int
    columns: int


class _Target(NamedTuple):
    matrix: Matrix
    rounding: str
    columns: int


class Reference:
    """Computes `expected`, which holds the two ends for each output by name, as dense matrices."""

    def __init__(self, harness: Harness, gemm: Gemm, owner: ExitStack) -> None:
        self._harness, self._gemm, self._in_parts = harness, gemm.joined, gemm
        self._memory = {name: harness.device.allocate(size, owner) for name, size in _sizes(gemm).items()}
        self.expected = {
            each.name: self._ends(
                each.name, INTEGER if each.dtype == INTEGER else FLOAT, gemm.m, each.columns
            )
            for each in _outputs(gemm)
        }
        self._operands = {each.name: each for each in gemm.joined.operands}
        self._groups: list[tuple[int, int, int]] = []

    @staticmethod
    def bytes_needed(gemm: Gemm) -> int:
        return sum(_sizes(gemm).values()) + _VALUES_BYTES

    def compute(
        self,
        addresses: Addresses,
        data: Data,
        approximate: bool,
        ends: Sequence[int] = (),
        a: Matrix | None = None,
    ) -> None:
        """An expert layer gives its products the `ends` of their groups, and the second its inexact `a`."""
        gemm, allowed = self._gemm, tolerance(self._gemm, data, approximate)
        self._groups = _groups(ends or checked_routing(gemm, data).ends) if gemm.experts else []
        if gemm.experts:
            experts = (array.array("i", [expert]) * (end - first) for expert, first, end in self._groups)
            self._harness.device.write(self._memory["experts"], b"".join(experts))
        addresses = {**addresses, **dict(self._joined(addresses))}
        means = self._of_rows(addresses)
        a = a or self._factor(A, addresses, "a_prologue", means)
        b = self._dequantised(addresses) if gemm.is_quantised else self._factor(B, addresses, "b_prologue")
        if gemm.quantise_a:
            a = self._quantised(a)
        elif gemm.block_scales:
            a = self._block_scaled(gemm.a, scaling.A_SCALES, 1, addresses)
        if gemm.block_scales:
            b = self._block_scaled(gemm.b, scaling.B_SCALES, scaling.BLOCK, addresses)
        steps = program(gemm, gemm.formula(), addresses, approximate, means=means)
        # A plain workload's tolerance covers the rounding of its output.
        is_rounded = not is_bare_product(gemm) or allowed == Tolerance()
        last = _Target(self.expected[C], gemm.out_dtype if is_rounded else FLOAT, gemm.out_n)
        if gemm.experts:  # only the weights and the vectors differ from one expert to the next
            a, last = a._replace(batch_stride=0), last._replace(matrix=last.matrix._replace(batch_stride=0))
        if gemm.chain is None:
            self._product(a, b, gemm.n, gemm.k, allowed, steps, last)
            if gemm.starts_norm:
                self._start_norm(addresses)
            return
        middle = self._ends("middle", gemm.dtype, gemm.m, gemm.width)
        self._product(a, b, gemm.n, gemm.k, allowed, steps, _Target(middle, gemm.dtype, gemm.width))
        chained = self._factor(CHAINED, addresses)
        steps = program(gemm, element(FLOAT), addresses, approximate)
        self._product(middle, chained, gemm.chain, gemm.width, chained_tolerance(gemm), steps, last)

    def _joined(self, addresses: Addresses) -> Iterator[tuple[str, int]]:
        """Copies each operand that comes in parts into one piece, and yields its name and new address."""
        for name in _wholes(self._in_parts):
            target = self._memory[_WHOLE + name]
            yield name, target
            for part in self._in_parts.parts_of(name).values():
                self._harness.device.copy(target, addresses[part.name], part.bytes)
                target += part.bytes

    def _of_rows(self, addresses: Addresses) -> Matrix:
        """The mean square of each row that is normalised, broadcast along the row."""
        gemm, (m, k) = self._gemm, (self._gemm.m, self._gemm.k)
        if gemm.finishes_norm:
            rows = dense(addresses[A_RMS], FLOAT, m, k := k // RMS_GROUP)
        elif gemm.is_normalised:
            (root,), rows = (
                gemm.formula("a_prologue").mean_square.args,
                self._ends("unnormalised", FLOAT, m, k),
            )
            self._map(root, addresses, dense(addresses[A], gemm.dtype, m, k), _Target(rows, FLOAT, k))
        else:
            return NO_MATRIX
        return self._mean_squares(rows, 1, k)._replace(column_stride=0)

    def _mean_squares(self, matrix: Matrix, runs: int, length: int) -> Matrix:
        """Those of the runs that make up each of a dense matrix's rows."""
        means = self._ends("means", FLOAT, self._gemm.m, runs)
        self._harness.sweep("mean_squares", means.low, matrix.low, matrix.high, self._gemm.m * runs, length)
        return means

    def _start_norm(self, addresses: Addresses) -> None:
        gemm, c, runs = self._gemm, self.expected[C], self._gemm.n // RMS_GROUP
        self._map(gemm.next_formula, addresses, c, _Target(self.expected[NEXT_A], gemm.dtype, gemm.n))
        rows = self._ends("unnormalised", FLOAT, gemm.m, gemm.n)
        self._map(gemm.next_formula.args[0], addresses, c, _Target(rows, FLOAT, gemm.n))
        roots, means = (
            _Target(self.expected[NEXT_RMS], FLOAT, runs),
            self._mean_squares(rows, runs, RMS_GROUP),
        )
        self._map(apply("sqrt", mean_square()), addresses, NO_MATRIX, roots, means)

    def _map(
        self,
        root: Node,
        addresses: Addresses,
        x: Matrix,
        target: _Target,
        means: Matrix = NO_MATRIX,
        rows: int = 0,
    ) -> None:
        """Applies a formula to each element of a matrix that has so many rows, or else M."""
        gemm = self._gemm
        band = _Band(0, gemm.batch, 0, rows or gemm.m, target.columns)
        self._evaluate(program(gemm, root, addresses, False, x, means), iter([(band, _NO_SUMS)]), target)

    def _factor(
        self, name: str, addresses: Addresses, prologue: str = "", means: Matrix = NO_MATRIX
    ) -> Matrix:
        """A matrix as it is multiplied, which is after its prologue if the workload has that one."""
        gemm, operand = self._gemm, self._operands[name]
        sizes = operand.rows, operand.columns
        given = dense(addresses[name], operand_dtype(gemm, operand), *sizes, operand.is_transposed)
        if not (prologue and getattr(gemm, prologue)):
            return given
        rows, columns = sizes[::-1] if operand.is_transposed else sizes
        target = _Target(self._ends("operand", gemm.dtype, rows, columns), gemm.dtype, columns)
        self._map(gemm.formula(prologue), addresses, given, target, means, rows)
        return target.matrix

    def _dequantised(self, addresses: Addresses) -> Matrix:
        gemm, weights, pitch = self._gemm, self._memory["weights"], self._operands[packing.SCALES].pitch
        code = gemm.b.bits, packing.stored_offset(gemm.b_dtype), int(gemm.b_dtype == packing.FLOAT4)
        sizes = pitch, gemm.group_size or gemm.k, gemm.n, gemm.k
        for number, at in self._matrices(gemm.b, addresses):
            target = weights + number * gemm.n * gemm.k * byte_width(gemm.dtype)
            scales = at[packing.SCALES], at.get(packing.ZEROS, 0)
            self._harness.sweep("dequantise", target, gemm.dtype, at[B], *code, *scales, *sizes)
        return dense(weights, gemm.dtype, gemm.n, gemm.k, transposed=True)

    def _block_scaled(self, factor: Operand, scales: str, block_rows: int, addresses: Addresses) -> Matrix:
        scaled, sizes = self._memory[_SCALED + factor.name], (factor.rows, factor.columns)
        blocks = *self._operands[scales].dense_strides[1:], block_rows, scaling.BLOCK
        for number, at in self._matrices(factor, addresses):
            target = scaled + 4 * number * factor.batch_stride
            self._harness.sweep(
                "scale_blocks", target, at[factor.name], factor.dtype, at[scales], *blocks, *sizes
            )
        return dense(scaled, FLOAT, *sizes, factor.is_transposed)

    def _matrices(self, factor: Operand, addresses: Addresses) -> Iterator[tuple[int, Addresses]]:
        """The number of each of a factor's matrices that is in use, and the addresses that go with it."""
        own = [each for each in self._gemm.operands if each.is_per_expert]
        for expert in (group[0] for group in self._groups) if factor.is_per_expert else (0,):
            moved = {each.name: addresses[each.name] + expert * each.bytes // each.batch for each in own}
            yield expert, {**addresses, **moved}

    def _quantised(self, a: Matrix) -> Matrix:
        """A as its float8 values times their scales."""
        gemm, ends = self._gemm, self._ends(_SCALED + A, FLOAT, self._gemm.m, self._gemm.k)
        length, least = scaling.sharing_a_scale(gemm.k, gemm.block_scales)
        runs = gemm.m * gemm.k // length
        self._harness.sweep("quantise", ends.low, ends.high, a.low, a.high, a.dtype, least, length, runs)
        return ends if a.low != a.high else ends._replace(high=ends.low)

    def _ends(self, name: str, dtype: str, rows: int, columns: int) -> Matrix:
        lows = dense(self._memory[name], dtype, rows, columns)
        return lows._replace(high=lows.low + self._gemm.batch * rows * columns * byte_width(dtype))

    def _product(
        self,
        a: Matrix,
        b: Matrix,
        n: int,
        k: int,
        allowed: Tolerance,
        steps: tuple[Step, ...],
        target: _Target,
    ) -> None:
        """Multiplies two matrices, of which at most one is inexact, and applies `steps` to the sums."""
        passes = {"products": (_MIDDLE, _MIDDLE)}
        if allowed.spread:
            passes["squares"] = _SQUARE, _SQUARE
        if a.low != a.high or b.low != b.high:
            passes["slack"] = (_RADIUS, _MAGNITUDE) if a.low != a.high else (_MAGNITUDE, _RADIUS)
        planes = (self._memory[name] if name in passes else 0 for name in ("products", "squares", "slack"))
        sums = *planes, n, *map(float, astuple(allowed))

        def summed() -> Iterator[tuple[_Band, tuple[float, ...]]]:
            for band in _bands(self._gemm, n, self._groups[-1][-1] if self._groups else self._gemm.m):
                blocks = self._rows_of_tiles(band) * ceil_div(n, _TILE_COLUMNS)
                for name, parts in passes.items():
                    job = a, b, parts, band, k, self._memory[name], self._memory.get("strips", 0)
                    self._harness.run("multiply", blocks, job)
                yield band._replace(columns=target.columns), sums

        self._evaluate(steps, summed(), target)

    def _rows_of_tiles(self, band: _Band) -> int:
        """Counts those of `multiply`. With experts, it also writes their strips, so one launch takes all."""
        if not self._gemm.experts:
            return band.products * ceil_div(band.rows, _TILE_ROWS)
        spans = (
            (expert, max(first - band.first_row, 0), min(end - band.first_row, band.rows))
            for expert, first, end in self._groups
        )
        strips = tuple(
            (expert, top, end) for expert, first, end in spans for top in range(first, end, _TILE_ROWS)
        )
        self._harness.device.write(self._memory["strips"], packed(strips))
        return len(strips)

    def _evaluate(
        self, steps: tuple[Step, ...], bands: Iterator[tuple[_Band, tuple[float, ...]]], target: _Target
    ) -> None:
        harness, code, block_bytes = self._harness, packed(steps), len(steps) * THREADS * _INTERVAL_BYTES
        blocks = min(max(_VALUES_BYTES // block_bytes, 1), 8 * harness.gpu.multiprocessors)
        with ExitStack() as owner:
            listing, values = (
                harness.device.allocate(size, owner) for size in (len(code), blocks * block_bytes)
            )
            harness.device.write(listing, code)
            for band, sums in bands:
                job = band, sums, target.matrix, target.rounding, listing, len(steps), values
                harness.run("evaluate", blocks, (*job, self._memory.get("experts", 0)))
            harness.device.synchronize()


def _groups(ends: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each expert that has rows, with its first and their end."""
    return [
        (expert, *span) for expert, span in enumerate(itertools.pairwise((0, *ends))) if span[0] < span[1]
    ]


def _bands(gemm: Gemm, columns: int, end: int) -> Iterator[_Band]:
    """Covers each product's rows before `end`."""
    fitting = BAND_ELEMENTS // columns
    rows = min(max(fitting // _TILE_ROWS * _TILE_ROWS or fitting, 1), gemm.m)
    products = max(BAND_ELEMENTS // (gemm.m * columns), 1) if rows == gemm.m else 1
    for product in range(0, gemm.batch, products):
        for row in range(0, end, rows):
            yield _Band(product, min(products, gemm.batch - product), row, min(rows, end - row), columns)


def _outputs(gemm: Gemm) -> list[Operand]:
    return [each for each in gemm.operands if each.role is Role.OUTPUT]


def _wholes(gemm: Gemm) -> dict[str, int]:
    """The bytes of each operand that comes in parts."""
    return {each.name: each.bytes for each in gemm.joined.operands if gemm.parts_of(each.name)}


def _sizes(gemm: Gemm) -> dict[str, int]:
    """The bytes of each allocation."""
    bands = (next(_bands(gemm, columns, gemm.m)) for columns in (gemm.n, gemm.chain or gemm.n))
    plane = 8 * max(band.products * band.rows * band.columns for band in bands)
    weights = gemm.b.batch * gemm.n * gemm.k
    has_prologue = bool(gemm.a_prologue or gemm.b_prologue)
    sizes = {
        **{each.name: 8 * gemm.batch * gemm.m * each.columns for each in _outputs(gemm)},
        "products": plane,
        "squares": plane * (not is_bare_product(gemm)),
        "slack": plane * bool(has_prologue or gemm.chain or gemm.experts),
        "operand": 2 * (gemm.a.bytes if gemm.a_prologue else gemm.b.bytes) * has_prologue,
        "weights": weights * byte_width(gemm.dtype) * gemm.is_quantised,
        _SCALED + A: gemm.m * gemm.k * (8 if gemm.quantise_a else 4 * gemm.block_scales),
        _SCALED + B: 4 * weights * gemm.block_scales,
        "middle": 2 * gemm.m * gemm.width * byte_width(gemm.dtype) * (gemm.chain is not None),
        "unnormalised": 8 * gemm.m * (gemm.k * gemm.is_normalised + gemm.n * gemm.starts_norm),
        "experts": 4 * gemm.m * bool(gemm.experts),
        "strips": _STRIP_BYTES * (gemm.m // _TILE_ROWS + gemm.experts) if gemm.experts else 0,
        "means": 8 * gemm.m * (gemm.n // RMS_GROUP if gemm.starts_norm else bool(gemm.required_numbers)),
        **{_WHOLE + name: size for name, size in _wholes(gemm).items()},
    }
    return {name: size for name, size in sizes.items() if size}
