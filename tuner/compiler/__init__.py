"""Program → CUDA → cubin, cached. TVM is imported only by `build`."""
