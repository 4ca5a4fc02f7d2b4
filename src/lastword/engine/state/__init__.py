"""What the engine keeps of a sequence's past between steps."""
