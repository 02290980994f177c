"""The first kernel, which takes A's rows through their prologue and the quantiser, into the workspace."""

import itertools

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tuner.hardware import Gpu
from tuner.intrinsics import copies, hopper
from tuner.intrinsics.emit import Value, register, u32
from tuner.plan import Launch, Plan
from tuner.rules.activations.launch import FLOAT_BYTES, VECTOR_BYTES, Preparation
from tuner.rules.activations.quantiser import larger, largest_magnitude, quantised, scale_for
from tuner.rules.activations.reductions import Team, over_lanes, over_team
from tuner.rules.activations.rows import Prologue, Results, Row
from tuner.rules.family import Program
from tuner.rules.wgmma.demands import RUN
from tuner.rules.wgmma.parameters import Parameters
from tuner.rules.wgmma.pipeline import PIPELINE
from tuner.rules.wgmma.rounding import elements, of_its_kind, packed
from tuner.rules.wgmma.tensors import Tensors
from tuner.workload import Gemm, byte_width, scaling

_HELD_RUNS = 2  # with more to a thread, the prologue's tensors are fetched only as they are needed


def first_program(gemm: Gemm, gpu: Gpu, launch: Launch) -> Program:
    shape = Preparation(gemm)
    with IRBuilder() as builder, T.prim_func():
        T.func_name(shape.name)
        _Block(shape, launch).emit(gpu.has("dependent_launch"))
    return Program(tvm.IRModule({shape.name: builder.get()}), PIPELINE, Plan((launch,)))


class _Block:
    """The running block. Making one enters the device code."""

    def __init__(self, shape: Preparation, launch: Launch) -> None:
        gemm, values = shape.gemm, Parameters(launch.arguments)
        self._gemm, self._shape, self._parameters, self._size = gemm, shape, values, byte_width(gemm.dtype)
        T.device_entry()
        row, piece = T.cta_id([values.m, shape.pieces]) if shape.pieces > 1 else (T.cta_id([values.m]), 0)
        self._thread, self._shared = T.thread_id([shape.threads]), None
        if shape.reductions:
            pool = T.alloc_buffer([launch.shared_bytes], "uint8", scope="shared.dyn", align=VECTOR_BYTES)
            self._shared = register("shared", T.cuda.cvta_generic_to_shared(pool.ptr_to([0])), "uint32")
        self._row = Row(row, values.a + row.astype("int64") * values.a_pitch)
        self._target = values[shape.result] + row.astype("int64") * shape.pitch_bytes
        firsts = range(0, shape.piece, shape.threads * RUN)
        self._runs = [piece * shape.piece + first + self._thread * RUN for first in firsts]
        self._team = Team(self._thread, shape.warps, lambda: T.evaluate(T.cuda.cta_sync()))
        self._prologue = Prologue(gemm, Tensors(gemm, values), self._team, self._runs)

    def emit(self, can_wait: bool) -> None:
        if can_wait and self._gemm.top_k:  # the product reads the routing as soon as it starts
            hopper.await_predecessor()
            hopper.release_successor()
        elif can_wait:
            # The product may start at once and fetch its weights, since it waits for this kernel's end.
            hopper.release_successor()
            self._prologue.prefetch(self._row.index < 1)
            hopper.await_predecessor()
        if self._gemm.k % RUN:
            self._prepare(is_dense=False)
            return
        with T.If(self._prologue.is_dense(self._row)):
            with T.Then():
                self._prepare(is_dense=True)
            with T.Else():
                self._prepare(is_dense=False)

    def _prepare(self, is_dense: bool) -> None:
        if not self._gemm.a_prologue:
            self._quantise(self._prologue.words(self._row, is_dense))
            return
        holds = is_dense and len(self._runs) <= _HELD_RUNS
        (results,) = self._prologue.results([self._row], is_dense, holds, self._shared)
        if self._gemm.quantise_a:
            self._quantise([self._rounded(*each) for each in results])
        else:
            self._store(results)

    def _store(self, results: Results) -> None:
        dtype, k, size = self._gemm.dtype, self._gemm.k, self._size
        for first, values in results:
            target = self._target + first.astype("int64") * size
            if k % RUN == 0:
                copies.store_global(target, packed(values, dtype), 4, first < k)
            for at, element in enumerate(elements(values, dtype) if k % RUN else ()):
                copies.store_global(target + at * size, [element], size, first + at < k)

    def _rounded(self, first: Value, values: list[Value]) -> list[Value]:
        """A prologue's results in A's type. Those past the row's end must not enter a token's scale."""
        values = [of_its_kind(value, self._gemm.dtype) for value in values]
        kept = self._prologue.inside(values, first) if self._shape.is_by_token else values
        return packed(kept, self._gemm.dtype)

    def _quantise(self, runs: list[list[Value]]) -> None:
        """Takes each run's words. A block of 128 is one run of each of 16 adjacent lanes."""
        dtype, k, shape, lanes = self._gemm.dtype, self._gemm.k, self._shape, scaling.BLOCK // RUN
        if shape.is_by_token:
            own = largest_magnitude(
                [word for run in runs for word in run], dtype, scaling.LEAST_TOKEN_MAGNITUDE
            )
            shared = self._shared + u32(self._gemm.is_normalised * shape.warps * FLOAT_BYTES)
            scales = [scale_for(*over_team([own], larger, self._team, shared))]
        else:
            owns = (largest_magnitude(run, dtype, scaling.LEAST_BLOCK_MAGNITUDE) for run in runs)
            scales = [scale_for(*over_lanes([own], larger, lanes)) for own in owns]
        for first, run, scale in zip(self._runs, runs, itertools.cycle(scales)):
            copies.store_global(
                self._target + first.astype("int64"), quantised(run, dtype, scale), 4, first < k
            )
        start = self._parameters.scales + self._row.index.astype("int64") * FLOAT_BYTES
        writes = self._thread < 1 if shape.is_by_token else self._thread % lanes < 1
        for first, scale in zip(self._runs, scales, strict=False):
            target = start + (first // scaling.BLOCK).astype("int64") * self._parameters.scale_pitch
            copies.store_global(target, [T.reinterpret("uint32", scale)], 4, T.And(writes, first < k))
