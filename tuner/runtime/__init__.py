"""Loads, chooses and launches kernels. It needs no compiler, XGBoost or NumPy."""

from tuner.runtime.kernels import Kernels, load

__all__ = ["Kernels", "load"]
