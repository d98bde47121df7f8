"""The file store for the page's documents. docs/documents.md describes the on-disk format."""
