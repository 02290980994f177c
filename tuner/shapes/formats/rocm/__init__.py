"""What hipBLASLt and rocBLAS log: lines for their bench programs, and profiles."""
