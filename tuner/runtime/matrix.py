"""A caller's tensor, as the few numbers that a launch needs."""

import functools
import sys
from typing import Any, NamedTuple

from tuner.errors import InputError
from tuner.workload import DTYPE_BITS

_DLPACK_CUDA = 2


class Matrix(NamedTuple):
    address: int
    rows: int
    columns: int
    row_stride: int  # in elements
    column_stride: int
    dtype: str
    device: int

    def pitch(self) -> int | None:
        """The elements from row to row, or None unless rows are contiguous and do not overlap."""
        if self.columns > 1 and self.column_stride != 1:
            return None
        if self.rows <= 1:  # the stride of a single row is arbitrary
            return self.columns
        return self.row_stride if self.row_stride >= self.columns else None

    def transposed(self) -> "Matrix":
        address, rows, columns, row_stride, column_stride, dtype, device = self
        return Matrix(address, columns, rows, column_stride, row_stride, dtype, device)

    def may_overlap(self, other: "Matrix") -> bool:
        return self.address < other._end() and other.address < self._end()

    def _end(self) -> int:
        last = (self.rows - 1) * self.row_stride + (self.columns - 1) * self.column_stride
        return self.address + (last + 1) * DTYPE_BITS[self.dtype] // 8


def is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def matrix_of(name: str, tensor: Any) -> Matrix:
    if is_torch(tensor):
        if not tensor.is_cuda:
            raise InputError(f"{name} must be on a CUDA device, and is on {tensor.device}")
        strides, device = tensor.stride(), tensor.get_device()
    else:
        tensor = _through_dlpack(name, tensor)
        strides, device = tensor.strides, tensor.device.index
    shape = tensor.shape
    if len(shape) != 2:
        raise InputError(f"{name} must have 2 dimensions, and has the shape {tuple(shape)}")
    dtype = _dtype_name(tensor.dtype)
    if dtype not in DTYPE_BITS:
        raise InputError(f"{name} has the type {dtype}, which no kernel takes")
    return Matrix(tensor.data_ptr(), shape[0], shape[1], strides[0], strides[1], dtype, device)


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _through_dlpack(name: str, tensor: Any) -> Any:
    if not hasattr(tensor, "__dlpack_device__"):
        raise InputError(f"{name} must be a PyTorch or DLPack tensor, not {type(tensor).__name__}")
    if tensor.__dlpack_device__()[0] != _DLPACK_CUDA:
        raise InputError(f"{name} must be on a CUDA device")
    import tvm_ffi

    return tvm_ffi.from_dlpack(tensor)
