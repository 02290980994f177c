"""The mma rule for TVM's `ms.tune_tir`. Importing this imports TVM."""

from tuner.rules.mma.meta_schedule import build, space_generator

__all__ = ["build", "space_generator"]
