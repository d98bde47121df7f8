"""On-disk model formats."""
