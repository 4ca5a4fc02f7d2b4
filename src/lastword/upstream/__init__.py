"""Another server as a backend: asking it, reading its stream, and repairing its endings."""
