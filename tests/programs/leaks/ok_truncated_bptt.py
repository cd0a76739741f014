import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class CharModel(nn.Module):
    def __init__(self, vocab=60, width=96):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.rnn = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens, state):
        out, state = self.rnn(self.embed(tokens), state)
        return self.head(out), state


model = CharModel().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
corpus = torch.randint(60, (16, 120 * 20 + 1), device=device)
hidden = None
for start in range(0, 120 * 20, 20):
    logits, hidden = model(corpus[:, start : start + 20], hidden)
    loss = F.cross_entropy(logits.flatten(0, 1), corpus[:, start + 1 : start + 21].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    hidden = tuple(part.detach() for part in hidden)
print(f"loss {loss.item():.4f}")
