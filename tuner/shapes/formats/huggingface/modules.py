"""Find the linear layers among the modules of a built model, and account for its other matrices."""

import contextlib
import fnmatch
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tuner.runtime.expert_layers import ExpertLayer
from tuner.runtime.expert_modules import is_experts, layer_of
from tuner.runtime.torch_tensors import dtype_name
from tuner.shapes.formats.huggingface.building import DTYPE
from tuner.shapes.formats.huggingface.layers import Contents, Layer, Part

_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size")  # as modules of attention call it
_OF_EXPERTS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")


def contents_of(model: Any) -> Contents:
    modules = dict(model.named_modules())
    parts, layers, read = _parts(model), [], set()
    parents = {module: modules[name.rpartition(".")[0]] for name, module in modules.items()}
    layouts = {module: _layout_of_experts(module, parent) for module, parent in parents.items()}
    # Square experts show no layout, but others of their class may.
    by_class = {type(module): layout for module, layout in layouts.items() if layout}
    in_float32 = model._keep_in_fp32_modules_strict or ()  # patterns, which loading applies
    for name, module in modules.items():
        parent = parents[module]
        width = next((vars(parent)[key] for key in _HEAD_WIDTHS if key in vars(parent)), None)
        is_grouped = is_experts(type(module))
        whole = _expert_layer(module, parent) if is_grouped else None
        for weight, layer in _layers_in(name, module, layouts[module] or by_class.get(type(module))):
            if weight.dtype != DTYPE or any(
                fnmatch.fnmatchcase(layer.name, f"*{each}*") for each in in_float32
            ):
                continue
            read.add(id(weight))
            if layer.weights:
                part = parts[module] if layer.part is Part.TEXT else layer.part
                layers.append(replace(layer, part=part, head_width=width, is_grouped=is_grouped, whole=whole))
    weights = dict(model.named_parameters())
    matrices = {name: each for name, each in weights.items() if each.dim() > 1 and "bias" not in name}
    others = {name: each.numel() for name, each in matrices.items() if id(each) not in read}
    return Contents(type(model).__name__, layers, others, sum(each.numel() for each in weights.values()))


def _parts(model: Any) -> dict[nn.Module, Part]:
    parts = dict.fromkeys(model.modules(), Part.TOWER if model.can_generate() else Part.TASK)
    parts |= dict.fromkeys(model.base_model.modules(), Part.TOWER)
    decoder = getattr(model.base_model, "get_decoder", model.get_decoder)()  # a head may be called `decoder`
    parts |= dict.fromkeys(decoder.modules(), Part.TEXT)
    if model.can_generate():
        if (head := model.get_output_embeddings()) is not None:
            parts[head] = Part.HEAD
    elif model is model.base_model and hasattr(model, "lm_head"):
        parts[model.lm_head] = Part.HEAD
    elif isinstance(pooler := getattr(model.base_model, "pooler", None), nn.Module):
        parts |= dict.fromkeys(pooler.modules(), Part.TASK)
    return parts


def _layers_in(name: str, module: nn.Module, layout: str | None) -> Iterator[tuple[nn.Parameter, Layer]]:
    """The module's own layers, each with its weight. `layout` is that of its experts, if known."""
    own = dict(module.named_parameters(recurse=False))
    weight, kind = own.get("weight"), type(module).__name__
    if weight is not None and weight.dim() == 2:
        rows, columns = weight.shape
        if isinstance(module, Conv1D):
            yield weight, Layer(name, columns, rows, "bias" in own, "kn")
        elif kind.endswith("Router"):
            if _is_linear_in_the_models_type(module):
                yield weight, Layer(name, rows, columns, "bias" in own, part=Part.ROUTER)
        elif isinstance(module, nn.Linear) and "Grouped" not in kind:
            yield weight, Layer(name, rows, columns, "bias" in own)
    elif layout:
        for key, stack in _stacks_in(module).items():
            experts, n, k = (stack if layout == "nk" else stack.mT).shape
            own_name = name if key == "weight" else f"{name}.{key}"
            yield stack, Layer(own_name, n, k, f"{key}_bias" in own, layout, experts, Part.EXPERT)


def _stacks_in(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that hold a matrix for each expert."""
    own = dict(module.named_parameters(recurse=False))
    keys = (*_OF_EXPERTS, *["weight"] * ("Experts" in type(module).__name__))
    return {key: own[key] for key in keys if key in own and own[key].dim() == 3}


def _layout_of_experts(module: nn.Module, parent: nn.Module) -> str | None:
    """How the module stores its experts, if it has any, and says so or shows it by their sizes."""
    if not (stacks := _stacks_in(module)):
        return None
    if "weight" in stacks:
        k = vars(module).get("in_features", vars(module).get("input_size"))
        return _layout_with(k, *stacks["weight"].shape[1:])
    if hasattr(module, "is_transposed"):
        return "kn" if module.is_transposed else "nk"
    if stacks.keys() == {"gate_up_proj", "down_proj"}:  # the first's N is twice the second's K
        return "nk" if stacks["gate_up_proj"].shape[1] == 2 * stacks["down_proj"].shape[2] else "kn"
    if "up_proj" in stacks and hasattr(parent, "config"):
        return _layout_with(getattr(parent.config, "hidden_size", None), *stacks["up_proj"].shape[1:])
    return None


def _layout_with(k: int | None, rows: int, columns: int) -> str | None:
    return {(False, True): "nk", (True, False): "kn"}.get((rows == k, columns == k))


def _expert_layer(experts: nn.Module, block: nn.Module) -> ExpertLayer | None:
    """Runs a block as far as its experts, to see how many of them its router gives to a token."""
    top_k = 0

    def stop(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        nonlocal top_k
        _, ids, _ = arguments
        top_k = ids.shape[-1]
        raise InterruptedError

    with contextlib.suppress(Exception), experts.register_forward_pre_hook(stop), torch.no_grad():
        block(experts.down_proj.new_empty(1, 1, experts.config.hidden_size))
    return layer_of(experts, top_k, dtype_name(DTYPE)) if top_k else None


def _is_linear_in_the_models_type(router: nn.Module) -> bool:
    """Runs a router as far as its product, since many compute that in float32."""
    weight, types = router.weight, []

    class FirstProduct(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is nn.functional.linear:
                types.append(args[1].dtype)
                raise InterruptedError
            return function(*args, **kwargs or {})

    with contextlib.suppress(Exception), FirstProduct():  # it may also want further arguments
        router(weight.new_empty(1, weight.shape[1]))
    return types == [DTYPE]
