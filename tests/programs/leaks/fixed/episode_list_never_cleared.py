import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(2, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(8), nn.Flatten())
        self.policy, self.value = nn.Linear(576, 6), nn.Linear(576, 1)
        self.saved_actions = []

    def act(self, screen):
        features = self.trunk(screen)
        dist = Categorical(logits=self.policy(features))
        action = dist.sample()
        self.saved_actions.append((dist.log_prob(action), self.value(features)[0]))
        return action.item()


agent = Agent().to(device)
optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
for episode in range(60):
    length = 10 + episode * 7 % 13
    rewards = [float(agent.act(torch.rand(1, 2, 48, 48, device=device)) == 0) for _ in range(length)]
    returns = torch.tensor(rewards, device=device).flip(0).cumsum(0).flip(0)
    log_probs, values = (torch.cat(column) for column in zip(*agent.saved_actions[-length:]))
    loss = -(log_probs * (returns - values.detach())).mean() + F.smooth_l1_loss(values, returns)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    agent.saved_actions.clear()
print(f"last return {sum(rewards):.0f}")
