"""Model output formats as data, and chat templates."""
