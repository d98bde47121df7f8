"""Reads TXT, CSV, JSON Lines, DOCX and RTF files, and converts between DOCX and Markdown."""
