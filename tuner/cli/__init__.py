"""Arguments and terminal output."""

from tuner.cli.app import main, tune_gemm

__all__ = ["main", "tune_gemm"]
