"""What makes the paged runner fast on CUDA: a Triton kernel, fused layers and graphs."""
