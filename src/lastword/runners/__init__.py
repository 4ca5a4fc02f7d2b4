"""What runs a model: the interface that the engine drives, and its two implementations."""
