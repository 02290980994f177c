"""Tensor-core and copy instructions, each as a table row."""
