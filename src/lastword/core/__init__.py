"""The pure core: requests, events, and how a turn's text becomes them. No I/O, async or arrays."""
