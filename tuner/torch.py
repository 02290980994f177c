"""Routes a PyTorch model's linear layers through tuned kernels. Importing it defines `torch.ops.tuner`."""

from tuner.integrations.torch.applying import Applied, apply, use
from tuner.integrations.torch.recording import record
from tuner.integrations.torch.router import Calls

__all__ = ["Applied", "Calls", "apply", "record", "use"]
