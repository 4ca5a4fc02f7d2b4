"""A module for each kind of layer: its settings, its weights, its state and its operations."""
