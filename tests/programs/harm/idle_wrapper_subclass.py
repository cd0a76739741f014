"""A wrapper subclass that answers for its own sizes, as jagged tensors do, lies idle in a variable."""

import torch

calls = []


class Wrap(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, dispatch_sizes_strides_policy="sizes"
        )
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        calls.append(str(function))
        return function(*[a.inner if isinstance(a, Wrap) else a for a in args], **(kwargs or {}))


idle, w = Wrap(torch.ones(300, 300)), torch.ones(4, requires_grad=True)
for step in range(30):
    (w * 2).sum().backward()
print(sorted(set(calls)))
