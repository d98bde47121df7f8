"""Rewrite a JSON Schema as one that llguidance enforces, and that accepts no additional value."""
