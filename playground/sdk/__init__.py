"""The Python API: `Playground`, `Client` and `Session`."""
