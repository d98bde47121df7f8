"""Training, on fastai and peft. Needs the `train` extra."""
