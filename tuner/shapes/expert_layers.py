"""An expert layer in the words of a model's configuration, as the columns of a workload."""

from typing import Any

from tuner.errors import InputError
from tuner.workload import steps
from tuner.workload.dtypes import HALVES, SPELLINGS
from tuner.workload.packing import QUANTISED_DTYPES
from tuner.workload.scaling import QUANTISED_A_DTYPE

USUAL_GATE = "swiglu"
USUAL_ACTIVATIONS = (("dtype", "bfloat16"),)  # of quantised weights, for `Row.likely`
BLOCK_FP8 = "block_fp8"
_FLOAT8 = {"b_dtype": QUANTISED_A_DTYPE, "quantise_a": True}


def sizes_of(hidden: int, width: int, epilogue: str) -> dict[str, Any]:
    is_gated = any(step.strip().lower() in steps.GATES for step in epilogue.split("+"))
    return {"n": width * (1 + is_gated), "k": hidden, "chain": hidden, "epilogue": epilogue}


def with_weights(values: dict[str, Any], spelling: str) -> dict[str, Any]:
    """Adds the columns of the weights' format. Float8 without blocks has a scale for each channel."""
    word = spelling.strip().lower().removeprefix("torch.")
    dtype = SPELLINGS.get(word)
    if word.replace("-", "_") == BLOCK_FP8:
        return values | _FLOAT8 | {"block_scales": True}
    if dtype in QUANTISED_DTYPES:
        return values | {"b_dtype": spelling}
    if dtype == QUANTISED_A_DTYPE:
        is_scaled = values.get("block_scales") or "col_scale" in values["epilogue"]
        epilogue = steps.joined("col_scale" * (not is_scaled), values["epilogue"])
        return values | _FLOAT8 | {"b_dtype": spelling, "epilogue": epilogue}
    if dtype in HALVES:
        return {"dtype": spelling} | values | {"b_dtype": spelling}
    known = ", ".join((*HALVES, BLOCK_FP8, QUANTISED_A_DTYPE, *QUANTISED_DTYPES))
    raise InputError(f"dtype is the format of the experts' weights, one of {known}, and not {spelling!r}")
