"""The CPU back end: weight packing and kernel programs."""
