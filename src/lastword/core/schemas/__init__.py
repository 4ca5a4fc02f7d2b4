"""JSON Schemas: read as people write them, opened into alternatives, and checked against a reply."""
