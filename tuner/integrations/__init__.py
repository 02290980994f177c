"""Takes tuned kernels into PyTorch, Relax and C."""
