"""Sampling rules: penalties, bias, bans and grammars."""
