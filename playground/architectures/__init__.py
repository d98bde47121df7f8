"""One config and layer description for each model family."""
