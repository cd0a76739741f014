import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

critic = nn.Sequential(nn.Linear(512, 128), nn.Softplus(), nn.Linear(128, 1)).to(device)
optimizer = torch.optim.Adam(critic.parameters(), lr=1e-4, betas=(0.5, 0.9))


def sample_real(count):
    return torch.randn(count, 512, device=device) + 0.5


def sample_fake(count):
    return torch.randn(count, 512, device=device)


for step in range(120):
    real = sample_real(128).requires_grad_()
    score = critic(real)
    score.sum().backward(create_graph=True)
    slope = real.grad.detach().norm(dim=1).mean().item()
    optimizer.zero_grad()
    loss = critic(sample_fake(128)).mean() - critic(real.detach()).mean()
    loss.backward()
    optimizer.step()
    real.grad = None
print(f"loss {loss.item():.4f} input slope {slope:.4f}")
