"""Which rivals a workload has, and what each needs."""

from tuner.report.comparison import Role
from tuner.workload import HALVES, Gemm
from tuner.workload.packing import FLOAT4
from tuner.workload.scaling import QUANTISED_A_DTYPE

OURS = "tuner"  # among a race's contenders
ROUTINGS = ("even", "skewed")

_OF_LINEAR = {
    "block FP8": (Role.DEEP_GEMM, Role.VLLM_CUTLASS, Role.CUBLASLT_BLOCKS, Role.HUMMING),
    "integers": (Role.MARLIN, Role.MACHETE, Role.HUMMING),
    "MXFP4": (Role.MARLIN, Role.HUMMING),
    "unquantised": (),
}
_OF_EXPERTS = {
    "block FP8": (Role.FUSED_EXPERTS, Role.TRITON_EXPERTS, Role.DEEP_GEMM),
    "integers": (Role.FUSED_EXPERTS,),
    "MXFP4": (Role.MATMUL_OGS,),
    "unquantised": (Role.FUSED_EXPERTS, Role.GROUPED_MM, Role.DEEP_GEMM),
}
# The epilogue that each format's rivals compute in an expert layer.
_GATES = {"unquantised": "swiglu", "block FP8": "swiglu", "MXFP4": "bias+clamped_swiglu"}
_PACKAGES = {
    Role.HUMMING: ("humming",),
    Role.FLASHINFER: ("vllm", "flashinfer"),
    Role.CUBLASLT_BLOCKS: (),
    Role.GROUPED_MM: (),
}


def format_of(gemm: Gemm) -> str:
    if gemm.block_scales:
        return "block FP8"
    return "MXFP4" if gemm.b_dtype == FLOAT4 else "integers" if gemm.is_quantised else "unquantised"


def rivals_of(gemm: Gemm) -> tuple[Role, ...]:
    if gemm.experts:
        return _OF_EXPERTS[format_of(gemm)]
    return _OF_LINEAR[format_of(gemm)] + (Role.FLASHINFER,) * (gemm.block_scales and gemm.quantise_a)


def packages_of(gemm: Gemm, rival: Role) -> tuple[str, ...]:
    needs_quantiser = rival is Role.CUBLASLT_BLOCKS and gemm.quantise_a
    return *(("vllm",) if needs_quantiser else _PACKAGES.get(rival, ("vllm",))), "torch"


def rival_in(contender: str) -> str:
    """What follows a comma in a contender's name is a setting of one rival."""
    return contender.partition(",")[0]


def refusal(gemm: Gemm) -> str:
    """Why the calls to the workload's rivals do not compute it; nothing if they do, which is at any sizes."""
    kind, is_layer = format_of(gemm), gemm.is_expert_layer
    if not rivals_of(gemm):
        return "the weights are neither integers nor scaled by blocks"
    if gemm.experts and not (is_layer and kind in _GATES):
        return f"the report has no call for {'integer experts' if is_layer else 'one grouped product'}"
    needed = {"b_layout": "nk", "epilogue": _GATES[kind] if is_layer else ""}
    free = {"dtype", "constant_b", *("experts", "top_k", "chain") * is_layer} | {
        "unquantised": set(),
        "block FP8": {"block_scales", *(("quantise_a", "b_dtype") if gemm.quantise_a else ("out_dtype",))},
        "integers": {"b_dtype", "group_size"},
        "MXFP4": {"b_dtype", "group_size", *("interleaved_gate",) * is_layer},
    }[kind]
    odd = {name for name in (*gemm.options(), *needed) if name not in free}
    odd -= {name for name, value in needed.items() if getattr(gemm, name) == value}
    fits = {
        "out_dtype": gemm.out_dtype in HALVES,
        "dtype": kind != "block FP8" or gemm.after_quantiser.dtype == QUANTISED_A_DTYPE,
        "b_dtype": kind != "integers" or gemm.b_dtype == "int4",
        "group_size": kind != "integers" or gemm.group_size,
    }
    odd |= {name for name, fit in fits.items() if not fit}
    columns = (f"{name} {getattr(gemm, name) or 'none'}".removesuffix(" True") for name in sorted(odd))
    return f"the report has no call for it with {', '.join(columns)}" if odd else ""
