"""Selects the training device and precision."""

import torch


def get_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_bfloat16() -> bool:
    """Return whether the device has native bfloat16. Emulation is slower than float32."""
    device = get_device()
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def create_autocast() -> torch.autocast:
    return torch.autocast(get_device().type, torch.bfloat16, enabled=has_bfloat16())
