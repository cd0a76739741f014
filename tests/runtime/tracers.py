"""Programs that trace, transform or watch their own operators, with deep samples forced at random moments.

`python -m tests.runtime.tracers FOLDER NAME...` runs each plainly and recorded, as `habits` does.
"""

import collections
import random
import re
import sys
import warnings

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.runtime.habits import handle, run_all

SAMPLES = 12
asked = []
"""What the tensors of `Opinionated` were asked."""


class Opinionated(torch.Tensor):
    """A wrapper that answers for its own sizes, strides, device and layout."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        how = {"dispatch_sizes_strides_policy": "sizes", "dispatch_device": True, "dispatch_layout": True}
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **how)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        asked.append(str(function))
        return function(*(getattr(arg, "inner", arg) for arg in args), **(kwargs or {}))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        hidden = []
        for layer in self.layers:
            x = layer(x).tanh()
            hidden.append(x[..., :1])
        return torch.cat(hidden, -1).sum()


def interrupted(work):
    """Return what `work` does while samples land in `SAMPLES` of the Python calls that it makes."""
    eye = torch.eye(4)
    holder = torch.nn.Module()
    holder.register_buffer("wrapped", Opinionated(eye))
    idle = [holder, eye.to_sparse(), eye.to_sparse_csr(), eye.requires_grad_().exp()]
    asked.clear()
    calls, moments = 0, set()

    def on_call(frame, event, argument):
        nonlocal calls
        calls += 1
        if calls in moments:
            handle.snapshot("forced")

    # The first run imports and fills caches, and the second counts the calls.
    for last in (False, False, True):
        if last:
            moments = set(random.Random(7).sample(range(1, calls + 1), SAMPLES))
        calls = 0
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            sys.settrace(on_call)
            try:
                result = work()
            finally:
                sys.settrace(None)
    return [result, asked, sorted(warning.category.__name__ for warning in seen), len(idle)]


def batch():
    return torch.arange(24.0).reshape(3, 8) / 24


def jit_trace():
    return interrupted(lambda: str(torch.jit.trace(Net(), batch()).inlined_graph))


def symbolic_make_fx():
    def work():
        def forward(weights, x):
            return torch.func.functional_call(net, weights, x)

        graph = make_fx(forward, tracing_mode="symbolic")(dict(net.named_parameters()), batch())
        (*_, last) = (node.meta["val"] for node in graph.graph.nodes if node.op == "placeholder")
        return graph.code, str(last.shape), len(last.fake_mode.shape_env.guards)

    net = Net()
    return interrupted(work)


def export():
    def work():
        shapes = {"x": {0: torch.export.Dim("batch")}}
        program = torch.export.export(net, (batch(),), dynamic_shapes=shapes, strict=False)
        return program.graph_module.code, re.sub(r"s\d+", "s", str(program.range_constraints))

    net = Net()
    return interrupted(work)


def vmap():
    net = Net()
    return interrupted(lambda: torch.func.vmap(net)(batch()).tolist())


def grad():
    net = Net()
    return interrupted(lambda: torch.func.vmap(torch.func.grad(net))(batch()).tolist())


def functionalize():
    net = Net().requires_grad_(False)
    return interrupted(lambda: make_fx(torch.func.functionalize(lambda x: net(x)))(batch()).code)


def fake_mode():
    def work():
        with FakeTensorMode():
            net = Net()
            net(batch()).backward()
            return [list(parameter.grad.shape) for parameter in net.parameters()]

    return interrupted(work)


def modes():
    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    class Function(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    def work():
        seen.clear()
        with Dispatch(), Function():
            Net()(batch()).backward()
        return seen

    seen = []
    return interrupted(work)


def profiler():
    def work():
        return Net()(batch()).item()

    with torch.profiler.profile() as profile:
        result = interrupted(work)
    # The raw events: an older torch merges nested ones by their times.
    names = (event.name() for event in profile.profiler.kineto_results.events())
    return result, sorted(collections.Counter(names).items())


if __name__ == "__main__":
    run_all(globals())
