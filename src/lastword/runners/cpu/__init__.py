"""The CPU runner: int8 weights, kernels written in Numba, and one decoder driven by a config."""
