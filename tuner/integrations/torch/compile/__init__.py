"""The pass that gives a compiled model's products, and what surrounds them, to `tuner::matmul`."""

from tuner.integrations.torch.compile.listing import compiled_workloads, listing
from tuner.integrations.torch.compile.marking import mark, mark_holders
from tuner.integrations.torch.compile.state import compiled_products, forgone_workloads, refresh
