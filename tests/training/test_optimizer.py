import pytest
import torch

from playground.training import optimizer


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_muon_uses_bfloat16_only_with_hardware_support(has_bfloat16, monkeypatch):
    monkeypatch.setattr(optimizer, "has_bfloat16", lambda: has_bfloat16)
    layer = torch.nn.Linear(25, 25)
    torch.nn.init.zeros_(layer.weight)
    bias = layer.bias.detach().clone()
    combined = optimizer.MuonWithAdam(layer, [layer.weight])
    combined.set_learning_rate(1)  # With rate 1 and size 25, the weight equals the update.
    layer(torch.randn(100, 25)).mul(torch.randn(100, 25)).sum().backward()
    combined.step()
    update = layer.weight.detach()
    assert torch.equal(update, update.bfloat16().float()) == has_bfloat16
    assert torch.linalg.svdvals(update).median() == pytest.approx(1, abs=0.35)
    torch.testing.assert_close(layer.bias.detach(), bias - 4 * layer.bias.grad.sign())
