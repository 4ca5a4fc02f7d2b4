"""Speculative decoding: proposing draft tokens, and deciding how many are worth a row."""
