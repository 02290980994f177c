"""Times quantised layers and expert layers beside the kernels that vLLM would run.

`lineup`, `racer` and `entries` run in the report's process, which imports neither PyTorch nor vLLM.
"""
