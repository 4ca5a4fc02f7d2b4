"""Encoders on the CPU runner: the decoder's layers and tiles, over whole texts."""
