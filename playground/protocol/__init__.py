"""Schemas that every interface shares: options, replies, events, errors and commands."""
