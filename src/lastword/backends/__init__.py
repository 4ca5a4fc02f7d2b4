"""What the server and the library need from a model, and what stands around every model."""
