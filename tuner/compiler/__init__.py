"""Program → CUDA → cubin, cached. Only `codegen` and `build` import TVM."""
