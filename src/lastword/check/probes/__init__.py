"""The probes. Each derives what it expects from the server's own uncut reply."""

from lastword.check.probes import calls, characters, limits, reasoning, stops, streams

PROBES = [
    probe
    for part in (limits, stops, streams, characters, reasoning, calls)
    for probe in part.PROBES
]
