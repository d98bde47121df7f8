"""Process-level services: paths, native threads, CPU limits and the disk cache."""
