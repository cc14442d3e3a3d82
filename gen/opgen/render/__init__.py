"""Text from templates: a step's CUDA source, and an op's Python shim."""
