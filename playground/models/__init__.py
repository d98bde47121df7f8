"""Model discovery, download, loading and registration."""
