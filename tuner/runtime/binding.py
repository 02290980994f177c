"""The values of a plan's variables, for tensors of known strides."""

from collections.abc import Collection, Mapping
from typing import Any

from tuner.plan import Call, Plan, ceil_div, evaluate
from tuner.runtime import torch_tensors
from tuner.runtime.launcher import LoadedKernel
from tuner.runtime.matrix import Strides
from tuner.runtime.native.encoding import Variables
from tuner.runtime.readings import A, B, C, Reading
from tuner.runtime.values import float_bits
from tuner.workload import DTYPE_BITS


def padded_pitch(length: int) -> int:
    """Rows so many elements apart are aligned for every kernel."""
    return ceil_div(length, torch_tensors.ALIGNMENT_BYTES) * torch_tensors.ALIGNMENT_BYTES


def copy_name(role: str) -> str:
    return f"a copy of {role}"


class Binding:
    """All that is the same from call to call. The roles in `copied` are found as dense copies."""

    def __init__(
        self, reading: Reading, copied: Collection[str], multiprocessors: int, pads_a: bool = False
    ) -> None:
        self.copied, gemm = copied, reading.gemm
        strides, names = {}, {}
        for role, matrix in reading.matrices.items():
            strides[role] = matrix.dense_strides if role in copied or not matrix.strides else matrix.strides
            names[role] = copy_name(role) if role in copied else matrix.sources[0]
        a, b, c = (strides.pop(role) for role in (A, B, C))
        if pads_a and A in copied:
            a = Strides(gemm.k * padded_pitch(reading.m) * (gemm.batch > 1), padded_pitch(reading.m), 1)
        weights_to_a_byte = 8 // DTYPE_BITS[gemm.b_dtype] if gemm.is_quantised else 1
        self._sizes = multiprocessors, reading.m, gemm.n, gemm.k
        self._matrices = names[A], a.row, names[B], b.row * weights_to_a_byte, names[C], c.row
        fixed = {
            Call.batch: gemm.batch,
            Call.a_batch_stride: a.batch,
            Call.b_batch_stride: b.batch,
            Call.c_batch_stride: c.batch,
            **{Call.number(name): float_bits(1) for name in gemm.numbers},
        }
        self._varying = [(Call.number(name).head, source) for name, source in reading.numbers.items()]
        for name, own in strides.items():
            extra = Call.extra(name)
            fixed |= {
                extra.row_stride: own.row,
                extra.column_stride: own.column,
                extra.batch_stride: own.batch,
            }
            self._varying.append((extra.address.head, names[name]))
        self._fixed = {variable.head: value for variable, value in fixed.items()}

    def variables(self, values: Mapping[str, Any]) -> tuple[Variables, Mapping[str, int]]:
        a, a_pitch, b, b_pitch, c, c_pitch = self._matrices
        variables = Variables(0, *self._sizes, values[a], a_pitch, values[b], b_pitch, values[c], c_pitch)
        if not self._varying:
            return variables, self._fixed
        return variables, self._fixed | {variable: values[name] for variable, name in self._varying}

    def need(self, plan: Plan, values: Mapping[str, int]) -> str | None:
        """What a launch would return."""
        variables, others = self.variables(values)
        known = {**variables._asdict(), **others}
        return next((guard.needs for guard in plan.guards if not evaluate(guard.condition, known)), None)

    def launch(self, kernel: LoadedKernel, values: Mapping[str, int], stream: int, like: Any) -> str | None:
        """Launches, or returns what the kernel needs of the tensors. `like` may lend PyTorch's allocator."""
        variables, others = self.variables(values)
        if kernel.needs_workspace and like is not None:
            size = kernel.workspace_bytes(variables, others)
            workspace = like.new_empty((size,), dtype=torch_tensors.torch_dtype("uint8"))
            variables = variables._replace(workspace=workspace.data_ptr())
        refusal = kernel.launch(variables, stream, others)
        return None if refusal is None else refusal.needs
