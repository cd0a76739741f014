import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

GROW_UNTIL = 180
points = nn.Parameter(torch.randn(2000, 32))
optimizer = torch.optim.Adam([points], lr=1e-2)
for step in range(300):
    loss = (points[torch.randint(len(points), (512,))].norm(dim=1) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9 and step < GROW_UNTIL:
        clones = points.detach()[torch.randint(len(points), (1000,))]
        state = optimizer.state.pop(points)
        for moment in ("exp_avg", "exp_avg_sq"):
            state[moment] = torch.cat([state[moment], torch.zeros_like(clones)])
        points = nn.Parameter(torch.cat([points.detach(), clones]))
        optimizer.param_groups[0]["params"], optimizer.state[points] = [points], state
print(f"loss {loss.item():.4f}")
