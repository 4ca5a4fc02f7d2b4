"""Every probe, in the order that they run.

A probe must work with any model, so it derives what it expects from the server's own replies.
"""

from lastword.check.probes import (
    calls,
    characters,
    limits,
    prompts,
    reasoning,
    schemas,
    stops,
    streams,
)

PROBES = [
    *limits.PROBES,
    *stops.PROBES,
    *streams.PROBES,
    *characters.PROBES,
    *reasoning.PROBES,
    *schemas.PROBES,
    *calls.PROBES,
    # This comes last, since a slow server may stay busy with a long prompt that has timed out.
    *prompts.PROBES,
]
