"""The contenders for a quantised linear layer.

Each takes the workload and a copy of its weights, repacks them, and returns the function that is timed.
The calls are those of vLLM 0.26 and Humming 0.1.22.
"""

from typing import Any

import torch
from torch import Tensor

from tuner.report.comparison import RIVALS, Role
from tuner.report.rivals.data import Call, Contender, Tokens, Weights, quantisation_config
from tuner.report.rivals.lineup import format_of, rivals_of
from tuner.runtime import Kernels, convert_weights
from tuner.runtime.schemes import scheme_of
from tuner.workload import Gemm
from tuner.workload.scaling import BLOCK


def rivals(gemm: Gemm) -> dict[str, Contender]:
    contenders: dict[Role, Contender] = {
        Role.DEEP_GEMM: deep_gemm,
        Role.VLLM_CUTLASS: cutlass,
        Role.CUBLASLT_BLOCKS: cublaslt,
        Role.FLASHINFER: flashinfer,
        Role.MARLIN: marlin_float4 if format_of(gemm) == "MXFP4" else marlin,
        Role.MACHETE: machete,
        Role.HUMMING: humming,
    }
    return {RIVALS[role]: contenders[role] for role in rivals_of(gemm)}


def converted(gemm: Gemm, weights: Weights) -> Any:
    if weights.scales is None:
        return weights.data
    names = scheme_of(config := quantisation_config(gemm)).names
    tensors = {names.weights: weights.data, names.scales: weights.scales}
    return convert_weights(tensors, config, gemm.out_dtype)


def ours(kernels: Kernels, gemm: Gemm, weights: Weights) -> Call:
    if gemm.block_scales and not gemm.quantise_a:
        b, scales, dtype = weights.data.T, weights.scales.T, getattr(torch, gemm.out_dtype)
        return lambda given: kernels.scaled_mm(
            given.x, b, given.padded_scales[: gemm.m], scales, out_dtype=dtype, constant_b=gemm.constant_b
        )
    packed = converted(gemm, weights)
    return lambda given: kernels.linear(given.x, packed, constant_b=gemm.constant_b)


def quantiser(x: Tensor, **layout: bool) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return per_token_group_quant_fp8(x, BLOCK, use_ue8m0=False, **layout)


def deep_gemm(gemm: Gemm, weights: Weights) -> Call:
    from vllm.utils.deep_gemm import fp8_gemm_nt

    def call(given: Tokens) -> Tensor:
        if gemm.quantise_a:
            a = quantiser(given.x, column_major_scales=True, tma_aligned_scales=True)
        else:
            a = given.x, given.padded_scales[: gemm.m]
        out = given.x.new_empty(gemm.m, gemm.n, dtype=getattr(torch, gemm.out_dtype))
        fp8_gemm_nt(a, (weights.data, weights.scales), out, is_deep_gemm_e8m0_used=False)
        return out

    return call


def cutlass(gemm: Gemm, weights: Weights) -> Call:
    from vllm._custom_ops import cutlass_scaled_mm

    def call(given: Tokens) -> Tensor:
        a, scales = (
            quantiser(given.x, column_major_scales=True) if gemm.quantise_a else (given.x, given.by_column)
        )
        return cutlass_scaled_mm(a, weights.data.T, scales, weights.scales.T, getattr(torch, gemm.out_dtype))

    return call


def cublaslt(gemm: Gemm, weights: Weights) -> Call:
    """It needs a multiple of 4 rows, and gets that padding for free."""

    def call(given: Tokens) -> Tensor:
        if gemm.quantise_a:
            a, scales = quantiser(given.padded, column_major_scales=True)
        else:
            a, scales = given.padded, given.padded_scales
        dtype = getattr(torch, gemm.out_dtype)
        return torch._scaled_mm(a, weights.data.T, scales, weights.scales.T, out_dtype=dtype)[: gemm.m]

    return call


def flashinfer(gemm: Gemm, weights: Weights) -> Call:
    from vllm.utils.flashinfer import flashinfer_fp8_blockscale_gemm

    return lambda given: flashinfer_fp8_blockscale_gemm(
        input=given.x, weight=weights.data, weight_scale=weights.scales, out_dtype=given.x.dtype
    )


def marlin(gemm: Gemm, weights: Weights) -> Call:
    from vllm._custom_ops import gptq_marlin_repack
    from vllm.model_executor.layers.quantization.utils import marlin_utils as utils
    from vllm.scalar_type import scalar_types

    empty = utils.marlin_make_empty_g_idx(weights.data.device)
    packed = gptq_marlin_repack(weights.data, empty, gemm.k, gemm.n, 4)
    scales = utils.marlin_permute_scales(weights.scales, gemm.k, gemm.n, gemm.group_size)
    workspace = utils.marlin_make_workspace_new(packed.device)
    return lambda given: utils.apply_gptq_marlin_linear(
        given.x, packed, scales, empty, empty, empty, workspace, scalar_types.uint4b8, gemm.n, gemm.k, True
    )


def marlin_float4(gemm: Gemm, weights: Weights) -> Call:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as utils

    layer = torch.nn.Module()
    layer.weight, layer.weight_scale, layer.params_dtype = *weights[:2], getattr(torch, gemm.dtype)
    layer.output_size_per_partition, layer.input_size_per_partition = gemm.n, gemm.k
    utils.prepare_fp4_layer_for_marlin(layer)
    return lambda given: utils.apply_fp4_marlin_linear(
        given.x, layer.weight, layer.weight_scale, None, layer.workspace, gemm.n, gemm.k
    )


def machete(gemm: Gemm, weights: Weights) -> Call:
    from vllm._custom_ops import machete_mm, machete_prepack_B
    from vllm.scalar_type import scalar_types

    dtype, b_type = weights.scales.dtype, scalar_types.uint4b8
    packed = machete_prepack_B(weights.data.T.contiguous().T, dtype, b_type, dtype)
    return lambda given: machete_mm(
        given.x, packed, b_type, b_group_scales=weights.scales, b_group_size=gemm.group_size
    )


def humming(gemm: Gemm, weights: Weights) -> Call:
    from humming.layer import HummingLayer  # type: ignore[import-not-found]

    data, scales, _ = weights
    configs: tuple[Any, Any]
    if gemm.block_scales:  # its reader of checkpoints would round the scales, and quantise by token
        activations = {"dtype": "float8e4m3", "group_size": BLOCK}
        configs, data = (activations | {"group_size_n": BLOCK}, activations), data.view(torch.int32)
    else:
        configs = quantisation_config(gemm), None
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # as vLLM asks for
    layer = HummingLayer(gemm.n, gemm.k, *configs, **padding, torch_dtype=getattr(torch, gemm.out_dtype))
    names = ("qweight", "scales") if format_of(gemm) == "integers" else ("weight", "weight_scale")
    layer.to(data.device).load_from_tensors(dict(zip(names, (data, scales), strict=True)))
    layer.transform()
    return lambda given: layer(given.x, input_scale=given.by_row)
