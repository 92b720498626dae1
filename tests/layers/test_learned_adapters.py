import peft
import pytest
import torch
from torch import nn

from support.layers import with_learned_adapter

LAYERS = {
    "linear": (lambda: nn.Linear(10, 14), (2, 5, 10)),
    "pointwise": (lambda: nn.Conv2d(10, 14, 1), (2, 10, 5, 6)),
    "strided": (lambda: nn.Conv2d(10, 14, 3, 2, 1), (2, 10, 5, 6)),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("method", ["lora", "dora"])
def test_outputs_and_gradients_are_pefts(method, kind):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, use_dora=method == "dora"
    )
    (stock,) = peft.inject_adapter_in_model(config, nn.Sequential(LAYERS[kind][0]()))
    learning = [each for each in stock.parameters() if each.requires_grad]
    learning[-1].data *= 1 + torch.rand_like(learning[-1])
    ours, states = with_learned_adapter(stock, method), torch.randn(LAYERS[kind][1], requires_grad=True)
    results = [
        (output := layer(states), torch.autograd.grad(output.square().sum(), [states, *weights]))
        for layer, weights in ((ours, ours.adapters.parameters()), (stock, learning))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
