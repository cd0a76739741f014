"""Training steps of known shape. Each function builds a model and gives back the function for one step."""

import torch
from torch import nn


def q_ensemble(width):
    """Four Q-networks and their targets, as in REDQ: a few hundred allocations a step."""

    def network():
        return nn.Sequential(
            nn.Linear(24, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )

    critics, targets = (nn.ModuleList(network() for _ in range(4)) for _ in range(2))
    optimizer = torch.optim.Adam(critics.parameters(), 1e-4)

    def step():
        state, following, reward = torch.randn(128, 24), torch.randn(128, 24), torch.randn(128, 1)
        with torch.no_grad():
            wanted = reward + 0.99 * torch.stack([target(following) for target in targets]).amin(0)
        loss = sum(nn.functional.mse_loss(critic(state), wanted) for critic in critics)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def lstm_rollout():
    """Twenty turns of a small cell: nearly all of the time is the overhead of operations."""
    cell, head = nn.LSTMCell(8, 32), nn.Linear(32, 1)
    optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], 1e-4)

    def step():
        state, loss = None, 0
        for observation in torch.randn(20, 4, 8):
            state = cell(observation, state)
            loss = loss + head(state[0]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.TransformerEncoder(layer, 4)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step():
        tokens = torch.randn(8, 32, 128)
        loss = nn.functional.mse_loss(model(tokens), tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


WORKLOADS = {
    "Q ensemble, width 128": lambda: q_ensemble(128),
    "LSTM rollout": lstm_rollout,
    "Q ensemble, width 512": lambda: q_ensemble(512),
    "transformer": transformer,
}
