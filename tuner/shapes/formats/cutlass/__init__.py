"""The output of `cutlass_profiler`, and the lists of problems that CUTLASS takes."""
