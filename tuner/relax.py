"""Tuned kernels in a TVM Relax model. Importing this imports TVM."""

from tuner.integrations.relax.cuda_runtime import load_cuda_runtime
from tuner.integrations.relax.database import Database
from tuner.integrations.relax.graph import workloads

__all__ = ["Database", "workloads"]

load_cuda_runtime()
