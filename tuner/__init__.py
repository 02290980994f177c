"""An auto-scheduling GEMM tuner for NVIDIA tensor cores."""
