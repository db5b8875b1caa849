"""Writes recorded.json: a small network, its data, and what PyTorch's Adam makes of them."""

import json
from pathlib import Path

import torch

SAMPLES, INPUTS, HIDDEN, OUTPUTS = 21, 5, 13, 3
STEPS, RATE = 60, 0.02


def flat(tensor: torch.Tensor) -> list[float]:
    return [float(f"{value:.9g}") for value in tensor.flatten().tolist()]


def main() -> None:
    torch.manual_seed(0)
    x = torch.randn(SAMPLES, INPUTS)
    y = torch.sin(x[:, :OUTPUTS] * x[:, -1:])
    layers = torch.nn.Linear(INPUTS, HIDDEN), torch.nn.ReLU(), torch.nn.Linear(HIDDEN, OUTPUTS)
    network = torch.nn.Sequential(*layers)
    before = [flat(parameter) for parameter in network.parameters()]
    optimiser = torch.optim.Adam(network.parameters(), lr=RATE)
    losses: list[float] = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = torch.nn.functional.mse_loss(network(x), y)
        loss.backward()
        optimiser.step()
        losses += flat(loss)
    record = {
        "torch": torch.__version__,
        "sizes": [SAMPLES, INPUTS, HIDDEN, OUTPUTS],
        "rate": RATE,
        "x": flat(x),
        "y": flat(y),
        "before": before,
        "losses": losses,
        "after": [flat(parameter) for parameter in network.parameters()],
    }
    Path(__file__).with_name("recorded.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
