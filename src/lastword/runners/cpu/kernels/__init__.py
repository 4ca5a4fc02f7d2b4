"""The kernels' source. Only the compiler process imports it; servers load its machine code."""
