"""The devices of the conformance suite, including CUDA if it is available."""

import torch

TORCH_DEVICES = ["cpu:0", *["cuda"] * torch.cuda.is_available()]
DEVICES = ["cpu", *TORCH_DEVICES]
