"""At a breakpoint the user sets a local variable, thinks for a few seconds, and continues."""

import io
import pdb
import time

import torch


class Keyboard:
    lines = ["!rate = 0.5\n", "continue\n"]

    def readline(self):
        if len(self.lines) == 1:
            time.sleep(4)
        return self.lines.pop(0)


def train():
    model, rate = torch.nn.Linear(8, 8), 0.1
    for step in range(3):
        model(torch.ones(2, 8)).sum().backward()
    pdb.Pdb(stdin=Keyboard(), stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()
    print("rate", rate)


train()
