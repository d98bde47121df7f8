"""Conversion of fastai 1 and 2 checkpoints, without torch."""
