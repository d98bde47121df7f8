"""Networks that run through torch."""
