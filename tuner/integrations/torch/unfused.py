"""Computes any workload with PyTorch's own operators, for the calls that no record serves.

It rounds where a kernel does: after a prologue, and once at the end.
Only `torch._grouped_mm` also rounds its sums.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuner.runtime.packed import unpacked_bytes
from tuner.runtime.torch_tensors import torch_dtype
from tuner.workload import CHAINED, FORMATS, HALVES, B, Gemm, Operand, Role, is_integer, packing, scaling
from tuner.workload.formula import MEAN_SQUARE, Node
from tuner.workload.operand import A_RMS, chained_name
from tuner.workload.routing import GROUP_ENDS, IDS, WEIGHTS

GROUPED_MULTIPLE = 8  # of the pitches that `torch._grouped_mm` takes and gives, in 16-bit elements
_MAX_GROUPS = 1023  # that it takes


def is_one_kernel(gemm: Gemm) -> bool:
    """Whether PyTorch too computes the workload with a single product, perhaps with a bias."""
    plain = {"dtype", "compute_dtype", "a_layout", "b_layout", "batch", "batch_invariant"}
    plain |= {"constant_b", "symmetric"}
    others = {name: value for name, value in gemm.options().items() if name not in plain}
    return others in ({}, {"epilogue": "bias"}) and gemm.dtype in (*HALVES, "float32")


def unfused(gemm: Gemm, a: Tensor, b: Tensor, extras: Sequence[Tensor], numbers: Sequence[float]) -> Tensor:
    """The workload's result, as a new contiguous tensor. The arguments are those of `tuner::matmul`."""
    if is_one_kernel(gemm):
        with_bias = torch.addmm if a.dim() == 2 else torch.baddbmm
        return (with_bias(extras[0].reshape(-1), a, b) if extras else a @ b).contiguous()
    given: dict[str, Any] = dict(zip((extra.name for extra in gemm.read_extras), extras, strict=True))
    given |= dict(zip(gemm.numbers, numbers, strict=True))
    given[B] = b
    if gemm.is_expert_layer:
        return _expert_layer(gemm, a, given)
    if gemm.experts:
        ends = given[GROUP_ENDS].flatten().cummax(0).values.clamp(0, len(a))
        return _in_groups(gemm, a.clone(memory_format=torch.contiguous_format), ends, given)
    for name in {operand.part_of for operand in gemm.operands if operand.part_of}:
        parts = [given[part.name] for part in gemm.parts_of(name).values()]
        given[name] = torch.cat([part if name == B else part.reshape(-1) for part in parts], dim=-1)
    b = given[B]
    if gemm.a_prologue:
        a = _rounded(_evaluated(gemm.formula("a_prologue"), a.float(), given), gemm.dtype)
    if gemm.is_quantised:
        b = _dequantised(gemm, b, given)
    if gemm.b_prologue:
        b = _rounded(_evaluated(gemm.formula("b_prologue"), b.float(), given), gemm.dtype)
    is_scaled = gemm.block_scales or gemm.quantise_a
    sums = _scaled_sums(a, b, gemm, given) if is_scaled else _sums(a, b, gemm)
    result = _evaluated(gemm.formula(), sums, given, gemm)
    if gemm.chain is not None:
        result = _sums(_rounded(result, gemm.dtype), given[CHAINED], gemm)
    return _rounded(result, gemm.out_dtype).contiguous()


def suits_grouped_mm(gemm: Gemm, *stacks: Tensor) -> bool:
    """Whether `torch._grouped_mm` multiplies by these weights. It is quick, and a compiler can trace it."""
    stored = [each.mT if gemm.b_layout == "nk" else each for each in stacks if each.dim() == 3]
    return (
        {gemm.dtype, gemm.b_dtype, gemm.out_dtype} == {"bfloat16"}
        and len(stored) == len(stacks)
        and all(each.is_contiguous() and len(each) <= _MAX_GROUPS for each in stored)
        and not any(size % GROUPED_MULTIPLE for each in stored for size in each.shape[1:])
        and not any(each.storage_offset() % GROUPED_MULTIPLE for each in stored)
    )


def _expert_layer(gemm: Gemm, a: Tensor, given: Mapping[str, Any]) -> Tensor:
    assert gemm.experts and gemm.top_k
    ids, factors = (given[name].reshape(-1, gemm.top_k, 1) for name in (IDS, WEIGHTS))
    is_present = (ids >= 0) & (ids < gemm.experts)
    owners, order = ids.where(is_present, gemm.experts).flatten().sort()
    every_id = torch.arange(gemm.experts, dtype=owners.dtype, device=a.device)
    values, ends = a[order // gemm.top_k], torch.searchsorted(owners, every_id, right=True, out_int32=True)
    for is_second, link in enumerate(gemm.links):
        names = (each.name for each in link.operands if each.is_per_expert)
        own = {name: given[chained_name(name) if is_second else name] for name in names}
        values = _in_groups(link, values.contiguous(), ends, own)
    weighted = values[order.argsort()].view(-1, gemm.top_k, gemm.out_n).float() * factors
    return _rounded(weighted.where(is_present, 0).sum(1), gemm.out_dtype)


def _in_groups(gemm: Gemm, a: Tensor, ends: Tensor, given: Mapping[str, Any]) -> Tensor:
    """The rows from the last end on may hold anything."""
    places = torch.arange(a.shape[0], dtype=ends.dtype, device=a.device)
    owners = torch.searchsorted(ends, places, right=True).clamp(max=len(ends) - 1)
    if suits_grouped_mm(gemm, given[B]):
        vectors = (each.name for each in gemm.extras if each.is_per_expert)
        by_row = {name: given[name].reshape(len(ends), -1)[owners] for name in vectors}
        sums = torch._grouped_mm(a, given[B], ends).float()
        return _rounded(_evaluated(gemm.formula(), sums, {**given, **by_row}, gemm), gemm.out_dtype)
    one = replace(gemm, experts=None, top_k=None)
    operands = [each for each in gemm.operands[1:] if each.role not in (Role.OUTPUT, Role.INDEX)]

    def product(expert: int, rows: slice) -> Tensor:
        b, *extras = (_part(given[each.name], each, expert, rows) for each in operands)
        return unfused(one, a[rows], b, extras, [given[name] for name in one.numbers])

    result = a.new_zeros((len(a), gemm.out_n), dtype=torch_dtype(gemm.out_dtype))
    if a.is_cuda and torch.cuda.is_current_stream_capturing():  # the host cannot read the ends
        for expert in range(len(ends)):
            result = product(expert, slice(None)).where(owners[:, None] == expert, result)
    elif not a.is_meta:
        for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if start < end:
                result[start:end] = product(expert, slice(start, end))
    return result


def _part(tensor: Tensor, operand: Operand, expert: int, rows: slice) -> Tensor:
    """What one expert and its rows read of an operand."""
    if operand.is_per_expert:
        return tensor.reshape(operand.batch, -1, tensor.shape[-1])[expert]
    return tensor.reshape(-1, operand.columns)[rows] if operand.axes[0] == "m" else tensor


def _sums(a: Tensor, b: Tensor, gemm: Gemm) -> Tensor:
    """The product in float32, or for integers in int32."""
    if is_integer(gemm.dtype):
        return (a.double() @ b.double()).long().int()
    if not a.is_cuda or gemm.dtype == "float32":
        return a.float() @ b.float()
    if gemm.dtype not in HALVES:
        a, b = a.bfloat16(), b.bfloat16()  # which holds every float8
    return (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out_dtype=torch.float32)


def _dequantised(gemm: Gemm, packed: Tensor, given: Mapping[str, Any]) -> Tensor:
    stored = unpacked_bytes(packed.T, gemm.b_dtype).T
    if gemm.b_dtype == packing.FLOAT4:
        index = (stored & 7).float()  # the magnitudes step by 0.5 up to 2, then by 1, and end at 6
        q = torch.maximum(index / 2, torch.maximum(index - 2, 2 * index - 8)) * (1 - (stored & 8) / 4)
    else:
        q = stored.float() - packing.stored_offset(gemm.b_dtype)
    scales, *zeros = (given[name].reshape(-1, 1, packing.scale_pitch(gemm.n)) for name in gemm.scale_names)
    q = q.reshape(len(scales), -1, gemm.n) - (zeros[0][..., : gemm.n] if zeros else 0)
    return _rounded(q * scales[..., : gemm.n], gemm.dtype).flatten(0, 1)


def _scaled_sums(a: Tensor, b: Tensor, gemm: Gemm, given: Mapping[str, Any]) -> Tensor:
    """The product of float8 factors with block scales, or of an A that is quantised first."""
    blocks = a.float().unflatten(1, (-1, scaling.BLOCK if gemm.block_scales else gemm.k))
    if gemm.quantise_a:
        least = scaling.LEAST_BLOCK_MAGNITUDE if gemm.block_scales else scaling.LEAST_TOKEN_MAGNITUDE
        largest = blocks.abs().fmax(blocks.new_full((), least)).amax(2, keepdim=True)
        # A GPU would multiply by the reciprocal of a plain number.
        scales = largest / blocks.new_full((), FORMATS[scaling.QUANTISED_A_DTYPE].largest)
        blocks = _rounded(blocks / scales, scaling.QUANTISED_A_DTYPE).float()
    else:
        scales = given[scaling.A_SCALES].reshape(len(a), -1, 1)
    if not gemm.block_scales:
        return _sums(blocks[:, 0], b, gemm.after_quantiser) * scales[:, 0]
    by_column = given[scaling.B_SCALES].reshape(-1, blocks.shape[1]).T.repeat_interleave(scaling.BLOCK, 1)
    weights = b.float().unflatten(0, (-1, scaling.BLOCK)) * by_column[:, None, : gemm.n]
    return (blocks * scales).flatten(1) @ weights.flatten(0, 1)


def _rounded(values: Tensor, dtype: str) -> Tensor:
    """Rounds to nearest. An integer or a float8 saturates, and NaN as an integer is 0."""
    kind = FORMATS[dtype]
    if is_integer(dtype) and values.is_floating_point():
        values = values.double().nan_to_num().round()
    if is_integer(dtype) or kind.bits == 8:
        values = values.clamp(kind.least, kind.largest)
    return values.to(torch_dtype(dtype))


def _evaluated(formula: Node, x: Tensor, given: Mapping[str, Any], gemm: Gemm | None = None) -> Tensor:
    """`gemm` is given for an epilogue."""

    def halved(whole: Tensor) -> Sequence[Tensor]:
        is_interleaved = gemm and gemm.interleaved_gate
        return (whole[..., ::2], whole[..., 1::2]) if is_interleaved else whole.chunk(2, dim=-1)

    halves = halved(x) if gemm and gemm.is_gated else (x,)
    values: dict[Node, Tensor] = {}
    for node in formula.nodes:
        if node.op == MEAN_SQUARE:
            row = values[node.args[0]].expand(x.shape) if node.args else given[A_RMS].reshape(len(x), -1)
            values[node] = row.square().mean(-1, keepdim=True)
        elif node.args:
            values[node] = _operation(node.op)(*(values[argument] for argument in node.args))
        elif node.op == "x":
            values[node] = halves[node.up]
        elif node.op == "read":
            values[node] = _read(node, given, halved)
        else:
            number = node.value if node.op == "constant" else given[node.text]
            values[node] = x.new_full((), number, dtype=torch_dtype(node.dtype))
    return values[formula].expand(halves[0].shape)


def _read(node: Node, given: Mapping[str, Any], halved: Callable[[Tensor], Sequence[Tensor]]) -> Tensor:
    """A formula's tensor, in a shape that broadcasts to the matrix."""
    assert node.tensor is not None
    tensor = given[node.tensor.name].to(torch_dtype(node.dtype))
    if node.tensor.factor and given[node.tensor.factor] == 0:
        return tensor.new_zeros(())
    if node.tensor.kind != "matrix":
        tensor = tensor.reshape((-1, 1) if node.tensor.by_row else (-1, *tensor.shape[-1:]))
    is_halved = node.tensor.gated and tensor.shape[-1] > 1
    return halved(tensor)[node.up] if is_halved else tensor


def _through(dtype: str, x: Tensor) -> Tensor:
    return x.to(torch_dtype(dtype)).to(x.dtype)


# The operations that PyTorch lacks, or has under another name.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "fma": lambda x, y, z: torch.addcmul(z, x, y),
    "both": torch.logical_and,
    "either": torch.logical_or,
    "invert": torch.logical_not,
    "select": torch.where,
    "float32": Tensor.float,
    "int32": lambda x: _rounded(x.trunc(), "int32"),
    **{name: functools.partial(_through, name) for name in (*HALVES, "int8", "uint8")},
}


def _operation(name: str) -> Callable[..., Tensor]:
    return _OPERATIONS.get(name) or getattr(torch, name)
