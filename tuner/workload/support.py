"""Which of the workloads that can be named can be tuned."""

from collections.abc import Iterator

from tuner.workload.gemm import Gemm

# By the type of the inputs: the accumulator's, and the outputs that can be written.
_TYPES = {
    "float16": ("float32", ("float16", "float32")),
    "bfloat16": ("float32", ("bfloat16", "float32")),
    "int8": ("int32", ("int32",)),
}


def untunable(gemm: Gemm) -> Iterator[str]:
    """Why no rule runs it on any card."""
    if gemm.dtype not in _TYPES:
        yield f"dtype must be one of {', '.join(_TYPES)}, not {gemm.dtype}"
        return
    accumulator, outputs = _TYPES[gemm.dtype]
    supported: dict[str, tuple[object, ...]] = {
        "b_dtype": (gemm.dtype,),
        "group_size": (None,),
        "compute_dtype": (accumulator,),
        "a_layout": ("mk",),
        "batch": (1,),
        "out_dtype": outputs,
        "epilogue": ("",),
    }
    for column, values in supported.items():
        if (value := getattr(gemm, column)) not in values:
            yield f"{column} must be {' or '.join(str(choice or 'none') for choice in values)}, not {value}"
