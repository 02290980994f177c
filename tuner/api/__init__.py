"""Wires the parts together. `tuner/__init__.py` offers the public names."""
