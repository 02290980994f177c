"""Which of the workloads that can be named can be tuned."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tuner.workload import packing, routing, scaling, steps
from tuner.workload.columns import FORMULA_COLUMNS, MAX_SIZE, MAX_SPLIT_NORM_M
from tuner.workload.dtypes import FLOAT8, HALVES
from tuner.workload.gemm import Gemm
from tuner.workload.operand import CHAINED, Role

MAX_TENSORS = 6  # of a workload's formulas
MAX_NORMALISED_K = 2**15  # a block keeps a row in its registers
SPLIT_NORM_MULTIPLE = 64  # so that a row's roots are whole vectors
MAX_PARTS, PART_MULTIPLE = 3, 64
_BYTES = ("int8", "uint8")
_FLOATS = (*HALVES, "float32")
_AS_A_LINEAR = "needs a_layout mk and b_layout nk, and takes no batch, chain, b_parts or prologue on B"
_RESERVED_NAMES = (CHAINED, packing.SCALES, packing.ZEROS)


class _Types(NamedTuple):
    b_dtype: tuple[str, ...]
    compute_dtype: tuple[str, ...]
    out_dtype: tuple[str, ...]


# By A's type.
_TYPES = {
    "float16": _Types(("float16", *packing.QUANTISED_DTYPES), ("float32", "float16"), (*_FLOATS, *_BYTES)),
    "bfloat16": _Types(("bfloat16", *packing.QUANTISED_DTYPES), ("float32",), (*_FLOATS, *_BYTES)),
    "float32": _Types(("float32",), ("tf32",), _FLOATS),
    **dict.fromkeys(_BYTES, _Types(_BYTES, ("int32",), ("int32", *_FLOATS, *_BYTES))),
    **dict.fromkeys(FLOAT8, _Types(FLOAT8, ("float32",), (*_FLOATS, *FLOAT8))),
}


def untunable(gemm: Gemm) -> Iterator[str]:
    """The reasons why no rule runs a workload on any GPU."""
    if reasons := list(_of_the_quantiser(gemm)) or list(_of_types(gemm.after_quantiser)):
        yield from reasons
        return
    if reasons := list(_of_experts(gemm)):
        yield from reasons
    elif gemm.is_expert_layer:
        first, second = gemm.links
        yield from _of_a_product(first)
        yield from (
            f"{each} (K is the experts' width in the second product)" for each in _of_a_product(second)
        )
    else:
        yield from _of_a_product(gemm)


def _of_a_product(gemm: Gemm) -> Iterator[str]:
    yield from _of_block_scales(gemm)
    yield from _of_weights(gemm)
    yield from _of_formulas(gemm)
    yield from _of_a_chain(gemm)
    yield from _of_a_norm(gemm)
    yield from _of_a_split_norm(gemm)
    yield from _of_parts(gemm)
    yield from _of_symmetry(gemm)


def mistaken_sums(gemm: Gemm) -> Iterator[str]:
    """The errors for formulas such as `relu+column(b,float16)`, which would discard the product.

    `Gemm` itself takes them, so that a database that holds one still opens.
    """
    return filter(None, (steps.mistaken_sum(getattr(gemm, column), column) for column in FORMULA_COLUMNS))


def _of_types(gemm: Gemm) -> Iterator[str]:
    if gemm.dtype == "tf32" or (gemm.dtype, gemm.compute_dtype) == ("float32", "float32"):
        yield "tensor cores round float32 to tf32: ask for that with dtype float32 and compute_dtype tf32"
    elif gemm.dtype not in _TYPES:
        yield f"dtype must be one of {', '.join(_TYPES)}, not {gemm.dtype}"
    else:
        for column, values in _TYPES[gemm.dtype]._asdict().items():
            if (value := getattr(gemm, column)) not in values:
                yield f"with {gemm.dtype}, {column} must be {' or '.join(values)}, not {value}"
    if (gemm.compute_dtype, gemm.out_dtype) == ("float16", "float32"):
        yield (
            "a float16 sum has no float32 precision to write: use compute_dtype float32, or out_dtype float16"
        )


def _of_the_quantiser(gemm: Gemm) -> Iterator[str]:
    if not gemm.quantise_a:
        if gemm.dtype in HALVES and gemm.b_dtype == scaling.QUANTISED_A_DTYPE:
            yield f"{gemm.b_dtype} weights need float8 activations: quantise_a makes those of {gemm.dtype}"
        return
    if gemm.dtype not in HALVES or gemm.b_dtype != scaling.QUANTISED_A_DTYPE:
        yield f"quantise_a needs dtype {' or '.join(HALVES)}, and b_dtype {scaling.QUANTISED_A_DTYPE}"
    if gemm.out_dtype not in _FLOATS:
        yield f"with quantise_a, out_dtype must be {' or '.join(_FLOATS)}, not {gemm.out_dtype}"
    if not _is_a_linear_layer(gemm):
        yield f"quantise_a {_AS_A_LINEAR}"
    if gemm.k > MAX_NORMALISED_K:
        yield f"quantise_a takes rows of up to {MAX_NORMALISED_K} elements, not {gemm.k}"


def _of_block_scales(gemm: Gemm) -> Iterator[str]:
    if not gemm.block_scales:
        return
    if gemm.after_quantiser.dtype not in FLOAT8:
        yield f"block_scales needs float8 inputs, or quantise_a, not {gemm.dtype}"
    if not _is_a_linear_layer(gemm):
        yield f"block_scales {_AS_A_LINEAR}"
    if gemm.k % scaling.BLOCK:
        yield f"block_scales needs K to be a multiple of {scaling.BLOCK}: pad K with zeros"


def _of_symmetry(gemm: Gemm) -> Iterator[str]:
    """That M must be N is left to `unsupported`, since M = 1 stands here for any M."""
    if not gemm.symmetric:
        return
    if (gemm.a_layout, gemm.b_layout) not in (("mk", "nk"), ("km", "kn")):
        yield "symmetric needs B stored as A is: b_layout nk for A·Aᵀ, or a_layout km for Aᵀ·A"
    is_float = gemm.dtype == gemm.b_dtype in _FLOATS and gemm.out_dtype in _FLOATS
    if not is_float or gemm.compute_dtype == "float16":
        yield f"symmetric takes and writes {' or '.join(_FLOATS)}, and sums in float32"
    others = gemm.a_prologue, gemm.b_prologue, gemm.is_gated, gemm.chain, gemm.b_parts, gemm.experts
    if any(others) or gemm.batch_invariant or gemm.splits_norm:
        yield "symmetric takes no prologue, gate, norm, chain, b_parts, experts or batch_invariant"


def _is_a_linear_layer(gemm: Gemm) -> bool:
    is_chain = gemm.chain and not gemm.is_expert_layer
    is_single = gemm.batch == 1 and not (is_chain or gemm.b_parts or gemm.b_prologue)
    return is_single and (gemm.a_layout, gemm.b_layout) == ("mk", "nk")


def _of_weights(gemm: Gemm) -> Iterator[str]:
    group = gemm.group_size
    if not gemm.is_quantised:
        if group is not None or gemm.zero_points:
            yield "group_size and zero_points need quantised weights: a b_dtype like int4 under 16-bit floats"
        return
    if gemm.k % packing.K_MULTIPLE:
        yield f"quantised weights need K to be a multiple of {packing.K_MULTIPLE}: pad K with zeros"
    if group is not None and (group < packing.K_MULTIPLE or group & (group - 1) or gemm.k % group):
        yield (
            f"group_size must be a power of two from {packing.K_MULTIPLE} that divides K, "
            f"or none for a scale to each channel, not {group}"
        )
    if gemm.zero_points and gemm.b_dtype == packing.FLOAT4:
        yield f"{packing.FLOAT4} has no zero points"
    if gemm.batch > 1:
        yield "quantised weights take no batch: fold it into M"


def _of_formulas(gemm: Gemm) -> Iterator[str]:
    yield from mistaken_sums(gemm)
    is_apart = gemm.is_normalised and gemm.is_quantised  # such a prologue is a kernel of its own
    if bool(gemm.a_prologue) + bool(gemm.b_prologue) + gemm.is_quantised - is_apart > 1:
        yield "only one operand goes through registers: choose a_prologue, b_prologue or quantised weights"
    if (gemm.a_prologue or gemm.b_prologue) and gemm.dtype not in HALVES:
        yield f"a prologue needs {' or '.join(HALVES)} inputs, not {gemm.dtype}"
    prologue_steps = f"{gemm.a_prologue}+{gemm.b_prologue}".split("+")
    if any(step.partition("(")[0] in (*steps.GATES, "addend") for step in prologue_steps):
        yield "swiglu and addend belong in the epilogue"
    if gemm.is_gated and (gemm.n % 2 or sum(map(gemm.epilogue.split("+").count, steps.GATES)) > 1):
        yield "swiglu comes once, and needs an even N: the gate's columns, and then as many of the up's"
    if gemm.interleaved_gate and not (gemm.is_gated and gemm.experts):
        yield f"interleaved_gate needs experts, and {' or '.join(steps.GATES)} in the epilogue"
    if gemm.formula().numbers and gemm.out_dtype == "int32":
        yield "addend works in float32, which cannot hold every int32: use residual, which adds exactly"
    tensors = gemm.tensors
    if len(tensors) > MAX_TENSORS:
        yield f"prologue and epilogue read at most {MAX_TENSORS} tensors, not {len(tensors)}"
    parts = (each.name for each in gemm.extras if each.part_of not in ("", each.name))
    whole = (each for each in gemm.after_quantiser.extras if not each.part_of)
    own = {each.name for each in whole if each.role is not Role.ELEMENTWISE}
    routes = [routing.GROUP_ENDS, routing.PAIR_TOKENS, routing.IDS, routing.WEIGHTS] * bool(gemm.experts)
    own.update(routes, [scaling.TOKEN_SCALES] * gemm.quantise_a, _RESERVED_NAMES)
    names = Counter([*(tensor.name for tensor in tensors), *gemm.numbers, *parts, *own])
    if repeated := [name for name, count in names.items() if count > 1]:
        yield f"{repeated[0]} names two different things: rename one"


def _of_experts(gemm: Gemm) -> Iterator[str]:
    if gemm.top_k is not None and not gemm.is_expert_layer:
        yield "top_k makes an expert layer, which needs experts, and its hidden size as chain"
    if gemm.experts is None:
        return
    if gemm.chain is not None and gemm.top_k is None:
        yield "with experts, chain makes an expert layer, which needs top_k"
    if gemm.experts > routing.MAX_EXPERTS or (gemm.top_k or 1) > routing.MAX_TOP_K:
        yield f"there can be {routing.MAX_EXPERTS} experts, and {routing.MAX_TOP_K} for each token"
    if gemm.pairs > MAX_SIZE:
        yield f"tokens times top_k must be at most {MAX_SIZE}"
    others = gemm.batch > 1, gemm.b_parts, gemm.a_prologue, gemm.b_prologue, gemm.batch_invariant
    if gemm.a_layout != "mk" or any(others):
        yield "experts need a_layout mk, and take no batch, b_parts, prologue or batch_invariant"
    if (
        gemm.dtype not in (*HALVES, *FLOAT8)
        or gemm.compute_dtype != "float32"
        or gemm.out_dtype not in _FLOATS
    ):
        yield f"experts take 16-bit or 8-bit floats, sum in float32, and write {' or '.join(_FLOATS)}"
    if not gemm.is_expert_layer:
        return
    if gemm.dtype not in HALVES:
        yield f"an expert layer takes {' or '.join(HALVES)}; quantise_a gives it float8 weights"
    if gemm.numbers or any(
        tensor.kind != "column" or tensor.name.startswith(CHAINED) for tensor in gemm.tensors
    ):
        yield f"an expert layer's epilogue reads only vectors along the columns, and none called {CHAINED}..."


def _of_a_chain(gemm: Gemm) -> Iterator[str]:
    if gemm.chain is None:
        return
    if gemm.dtype not in HALVES or gemm.is_quantised:
        yield f"a chain needs all three matrices in {' or '.join(HALVES)}"
    if gemm.batch > 1:
        yield "a chain takes no batch: fold it into M"


def _of_a_norm(gemm: Gemm) -> Iterator[str]:
    if _every_step(gemm).count(steps.RMS_NORM) > gemm.is_normalised:
        yield "rms_norm can only be in a_prologue, and only once"
    if gemm.is_normalised and (gemm.a_layout != "mk" or gemm.batch > 1 or gemm.chain):
        yield "rms_norm needs A stored as mk, and takes no chain and no batch: fold that into M"
    if gemm.is_normalised and gemm.k > MAX_NORMALISED_K:
        yield f"rms_norm takes rows of up to {MAX_NORMALISED_K} elements, not {gemm.k}"


def _of_a_split_norm(gemm: Gemm) -> Iterator[str]:
    if not (used := [step for step in _every_step(gemm) if step in steps.SPLIT_NORM_STEPS]):
        return
    if len(used) > 1 or not gemm.splits_norm:
        yield "an epilogue may begin with finish_norm, or else end with start_norm or start_summed_norm"
    others = gemm.a_prologue, gemm.b_prologue, gemm.chain, gemm.experts, gemm.quantise_a, gemm.batch_invariant
    if any(others) or gemm.batch > 1 or gemm.numbers != gemm.required_numbers:
        yield "a split norm takes no prologue, addend, batch, chain, experts, quantise_a or batch_invariant"
    if gemm.dtype != "bfloat16" or (gemm.starts_norm and (gemm.out_dtype != gemm.dtype or gemm.is_gated)):
        yield "a split norm takes bfloat16, and its first product writes that, without swiglu"
    if (gemm.n if gemm.starts_norm else gemm.k) % SPLIT_NORM_MULTIPLE:
        yield f"a split norm needs rows of a multiple of {SPLIT_NORM_MULTIPLE} elements"
    if gemm.m > MAX_SPLIT_NORM_M:
        yield f"a split norm takes an M up to {MAX_SPLIT_NORM_M}"


def _every_step(gemm: Gemm) -> list[str]:
    return f"{gemm.a_prologue}+{gemm.b_prologue}+{gemm.epilogue}".split("+")


def _of_parts(gemm: Gemm) -> Iterator[str]:
    if not gemm.b_parts:
        return
    sizes = gemm.part_sizes
    if sum(sizes) != gemm.n:
        yield f"b_parts must add up to N = {gemm.n}, and {gemm.b_parts} is {sum(sizes)}"
    if not 2 <= len(sizes) <= MAX_PARTS or any(size % PART_MULTIPLE for size in sizes):
        yield f"b_parts must be 2 to {MAX_PARTS} multiples of {PART_MULTIPLE}, not {gemm.b_parts}"
    if gemm.is_gated and sizes != (gemm.width, gemm.width):
        yield "with swiglu, b_parts must be two equal sizes: the gate's and the up's"
    if gemm.b_layout != "nk":
        yield "b_parts needs each part stored as a Linear's weight is, which is b_layout nk"
    if gemm.is_quantised or gemm.b_prologue or gemm.chain or gemm.batch > 1:
        yield "b_parts takes no quantised weights, prologue on B, chain or batch"
