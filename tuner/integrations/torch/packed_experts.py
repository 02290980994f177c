"""gpt-oss's experts with their MXFP4 weights packed as our kernels read them."""

from typing import Any

import torch
from torch import Tensor, nn

from tuner.errors import InputError
from tuner.integrations.torch import experts
from tuner.integrations.torch.unfused import unfused
from tuner.integrations.torch.workloads import Promises, named_workload
from tuner.runtime.checkpoints import converted
from tuner.runtime.expert_modules import stack_names
from tuner.workload.packing import FLOAT4_GROUP

_STORED = "blocks", "scales", "bias"  # with which a checkpoint's names end


class PackedExperts(nn.Module):
    """It takes a checkpoint's tensors under their own names, and can be called after `pack`."""

    has_gate = has_bias = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        for name, empty in self._checkpoint().items():
            self.register_parameter(name, nn.Parameter(empty, requires_grad=False))

    def pack(self) -> None:
        """Converts one product at a time, and drops its blocks."""
        for name, empty in self._checkpoint().items():
            if (shape := getattr(self, name).shape) != empty.shape:
                raise InputError(f"{name} is {tuple(shape)}, and the configuration says {tuple(empty.shape)}")
        for stack in stack_names(self):
            blocks, scales, bias = (getattr(self, f"{stack}_{end}") for end in _STORED)
            weights = converted({"blocks": blocks, "scales": scales}, experts.MXFP4, bias.dtype)
            delattr(self, f"{stack}_blocks")
            for end, tensor in ("", weights.data), ("_scales", weights.scales), ("_bias", bias.data):
                setattr(self, stack + end, nn.Parameter(tensor, requires_grad=False))

    @torch._disable_dynamo  # the host reads the routing
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Unpacks each expert in use, with PyTorch's operators. That is right on any device, and slow."""
        inputs = hidden_states, top_k_index, top_k_weights
        call = experts.call_of(self, inputs, {}, Promises(False, False), (Tensor, nn.Parameter))
        if call is None:
            given = ", ".join(f"{each.dtype} of {tuple(each.shape)} on {each.device}" for each in inputs)
            raise InputError(
                f"packed experts take [tokens, {self.config.hidden_size}] in float16 or bfloat16, with the "
                f"type and device of their biases, and ids and weights of [tokens, top_k]; they got {given}"
            )
        if not len(call.x):
            return torch.empty_like(call.x)
        with torch._C._DisableAutocast():
            return unfused(named_workload(call.key), *call.operands(is_traced=False), [])

    def _checkpoint(self) -> dict[str, Tensor]:
        """Tensors of the checkpoint's shapes, without memory."""
        config, tensors = self.config, {}
        hidden, width = config.hidden_size, config.intermediate_size
        for stack, n, k in zip(stack_names(self), (2 * width, hidden), (hidden, width), strict=True):
            shape = config.num_local_experts, n, k // FLOAT4_GROUP, FLOAT4_GROUP // 2
            for end, rank, dtype in zip(_STORED, (4, 3, 2), (torch.uint8, torch.uint8, None), strict=True):
                tensors[f"{stack}_{end}"] = torch.empty(shape[:rank], dtype=dtype, device="meta")
        return tensors
