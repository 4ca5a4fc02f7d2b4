"""Guardrails: detectors on prompts and replies, and the release of text that they have checked."""
