"""The local engine: model files, scheduling, sampling and grammars, over a `Runner`."""
