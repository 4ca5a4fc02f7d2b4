"""The Python library's front door."""
