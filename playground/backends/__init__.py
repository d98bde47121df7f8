"""The `ModelRunner` protocol and its implementations."""
