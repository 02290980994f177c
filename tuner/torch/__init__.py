"""Runs a PyTorch model's products on tuned kernels. Importing it defines `torch.ops.tuner`."""

from tuner.integrations.torch.applying import Applied, apply, use
from tuner.integrations.torch.recording import record, recording
from tuner.integrations.torch.router import Calls
from tuner.torch.loading import packed_mxfp4
from tuner.torch.packaging import package
from tuner.torch.tuning import tune

__all__ = ["Applied", "Calls", "apply", "package", "packed_mxfp4", "record", "recording", "tune", "use"]
