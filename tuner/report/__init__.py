"""Times what is served beside CUTLASS and cuBLASLt, and presents the result."""
