"""The fused kernel, the CUDA graph and their checks. They wrap the core's step."""
