"""The torch runner: transformers' own model definitions, on any device."""
