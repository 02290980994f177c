"""A step of a plan as the machine takes it, with the checks that the driver would make."""

import ctypes
import math

from tuner.plan import Scalar, evaluate

Index3 = ctypes.c_uint * 3
_MOST_SHARED_BYTES = 227 * 1024


class KernelFault(Exception):
    """A kernel or its launch did what a GPU does not allow."""


def _require(name, conditions):
    if unmet := [needs for needs, holds in conditions.items() if not holds]:
        raise KernelFault(f"{name} needs {', and '.join(unmet)}")


class _TensorMap(ctypes.Structure):
    """`CUtensorMap` of device.h, within the limits of `cuTensorMapEncodeTiled`."""

    _fields_ = (
        ("address", ctypes.c_uint64),
        *((name, ctypes.c_uint64 * 5) for name in ("sizes", "strides")),
        ("box", ctypes.c_uint * 5),
        *((name, ctypes.c_uint) for name in ("rank", "element_bytes", "swizzle_bytes", "rounds_to_tf32")),
    )

    def __init__(self, given, values):
        address, size = evaluate(given.address, values), given.element_bytes
        sizes, strides = (
            [evaluate(each, values) for each in row] for row in (given.sizes, given.stride_bytes)
        )
        box = [evaluate(each, values) for each in given.box]
        row_bytes, swizzle = box[0] * size, given.swizzle_bytes
        conditions = {
            "1 to 5 dimensions": 1 <= len(sizes) == len(box) == len(strides) + 1 <= 5,
            "elements of 1, 2 or 4 bytes": size in ((4,) if given.rounds_to_tf32 else (1, 2, 4)),
            "an address that is a multiple of 16": address % 16 == 0,
            "sizes from 1 to 2^32": all(1 <= each <= 2**32 for each in sizes),
            "strides that are multiples of 16 under 2^40": all(
                each in range(0, 2**40, 16) for each in strides
            ),
            "a box of 1 to 256 each way": all(1 <= each <= 256 for each in box),
            "a box whose rows are a multiple of 16 bytes": row_bytes % 16 == 0,
            # The driver takes narrower rows too, but the ISA does not say where they land.
            "a swizzle as wide as the box": swizzle == 0
            or (swizzle == row_bytes and swizzle in (32, 64, 128)),
        }
        _require(given.name, conditions)
        layout = tuple(sizes), (size, *strides), tuple(box), len(sizes)
        super().__init__(address, *layout, size, swizzle, given.rounds_to_tf32)


class Launch(ctypes.Structure):
    """`Launch` of machine.cc."""

    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_uint64)),
        *((name, Index3) for name in ("grid", "block")),
        *((name, ctypes.c_uint) for name in ("cluster", "shared_bytes", "is_dependent")),
    )

    def __init__(self, library, step, values):
        grid = tuple(evaluate(size, values) for size in step.grid)
        most_threads = min(ctypes.c_int.in_dll(library, f"most_threads_of_{step.entry}").value, 1024)
        conditions = {
            "a grid within the limits": min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16,
            "whole clusters of at most 8 blocks": step.cluster <= 8 and grid[0] % step.cluster == 0,
            "whole warps within its launch bounds": math.prod(step.block) in range(32, most_threads + 1, 32),
            "no more shared memory than there is": step.shared_bytes <= _MOST_SHARED_BYTES,
        }
        _require(step.entry, conditions)
        self._maps = []
        numbers = [self._argument(each, values) for each in step.arguments]
        entry = ctypes.cast(library[f"run_{step.entry}"], ctypes.c_void_p)
        arguments = (ctypes.c_uint64 * len(numbers))(*numbers)
        super().__init__(
            entry, arguments, grid, tuple(step.block), step.cluster, step.shared_bytes, step.dependent
        )

    def _argument(self, argument, values):
        if isinstance(argument, Scalar):
            value, limit = evaluate(argument.value, values), 2 ** (argument.bits - 1)
            _require(argument.name, {f"to fit in {argument.bits} bits": -limit <= value < limit})
            return value % 2**argument.bits
        self._maps.append(_TensorMap(argument, values))
        return ctypes.addressof(self._maps[-1])
