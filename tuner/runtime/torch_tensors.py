"""What a call borrows from PyTorch. The caller has imported it, or there would be no such tensor."""

import sys
from typing import Any

from tuner.errors import InputError

_ALIGNMENT_BYTES = 16  # the most that any kernel asks for


def check_call(a: Any, b: Any, out: Any, stream: int | None) -> None:
    if stream is not None:
        raise InputError("PyTorch tensors run on PyTorch's current stream: use `with torch.cuda.stream(...)`")
    wants_gradient = a.requires_grad or b.requires_grad or (out is not None and out.requires_grad)
    if wants_gradient and sys.modules["torch"].is_grad_enabled():
        raise InputError("matmul records no gradient: call it under torch.no_grad(), or detach the tensors")


def current_stream(device: int) -> int:
    # The public `current_stream(device).cuda_stream` builds an object, which costs more than the launch.
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(device)


def empty(like: Any, rows: int, columns: int, dtype: str) -> Any:
    torch_dtype = getattr(sys.modules["torch"], dtype, None)
    if torch_dtype is None:
        raise InputError(f"PyTorch has no type {dtype}")
    return like.new_empty((rows, columns), dtype=torch_dtype)


def dense(tensor: Any, keep_values: bool = True) -> Any:
    """The tensor itself if it is row-major, unpadded and aligned; otherwise a new one that is."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT_BYTES == 0:
        return tensor
    fresh = tensor.new_empty(tensor.shape)
    return fresh.copy_(tensor) if keep_values else fresh
