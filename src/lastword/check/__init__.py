"""`lastword check`: probes of how another server ends its replies."""
