"""Responses that are generated apart from any connection."""
