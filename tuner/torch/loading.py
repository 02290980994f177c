"""Implements `tuner.torch.packed_mxfp4`. Only calling it imports transformers."""

from typing import Any


def packed_mxfp4() -> Any:
    """The `quantization_config` with which transformers loads gpt-oss's experts as our kernels read them."""
    from tuner.integrations.torch.mxfp4_loading import Mxfp4Config

    return Mxfp4Config()
