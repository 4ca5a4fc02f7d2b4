"""All that belongs to the FMS Guardrails Orchestrator: its routes, shapes and config file."""
