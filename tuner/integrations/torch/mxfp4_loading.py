"""Has transformers load gpt-oss into `PackedExperts`, which needs neither Triton nor a 16-bit copy."""

from typing import Any

import transformers
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from tuner.errors import InputError
from tuner.integrations.torch.packed_experts import PackedExperts
from tuner.runtime.expert_modules import CLAMPED, activation_of, is_experts

_METHOD = "tuner_mxfp4"


class Mxfp4Config(transformers.Mxfp4Config):
    """transformers copies its loading attributes to the checkpoint's settings, if its class has this name."""

    def __init__(self) -> None:
        super().__init__()
        self.quant_method = _METHOD

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "dequantize": False}


@register_quantizer(_METHOD)
class Mxfp4Loader(HfQuantizer):
    is_trainable, is_compileable = False, True

    def is_serializable(self) -> bool:
        """No other program reads our order of the weights."""
        return False

    def validate_environment(self, *arguments: Any, **options: Any) -> None:
        if not self.pre_quantized:
            raise InputError("tuner.torch.packed_mxfp4() loads MXFP4, and this checkpoint is not quantised")

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if options.get("use_kernels"):
            raise InputError(
                "tuner.torch.packed_mxfp4() does not go with use_kernels, which has its own experts"
            )
        spared = self.quantization_config.modules_to_not_convert
        modules = {name: each for name, each in model.named_modules() if should_convert_module(name, spared)}
        if not (names := [name for name, each in modules.items() if _is_gpt_oss(each)]):
            raise InputError(f"{type(model).__name__} has no quantised experts like gpt-oss's")
        for name in names:
            config = modules[name].config
            if (limit := getattr(config, "swiglu_limit", CLAMPED[1])) != CLAMPED[1]:
                raise InputError(f"swiglu_limit is {limit!r:.60}, and tuner serves {CLAMPED[1]}")
            model.set_submodule(name, PackedExperts(config))

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        for name, module in model.named_modules():
            if isinstance(module, PackedExperts):
                try:
                    _check_is_loaded(module)
                    module.pack()
                except InputError as error:
                    raise InputError(f"{name}: {error}") from error


def _is_gpt_oss(module: nn.Module) -> bool:
    return is_experts(type(module)) and activation_of(module) == ("clamped_swiglu", True)


def _check_is_loaded(module: nn.Module) -> None:
    """transformers only warns of a missing tensor, and leaves its memory as it was."""
    for name, tensor in module.named_parameters():
        if tensor.is_meta or type(tensor) is not nn.Parameter:
            raise InputError(
                f"{name} is offloaded or sharded, and packed experts must be whole on one device"
            )
        if not getattr(tensor, "_is_hf_initialized", False):
            raise InputError(f"the checkpoint has no {name}")
