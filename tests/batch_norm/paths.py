"""A lone rank's two paths on a GPU: one launch, which it takes where it can, and the stages."""

from torch.utils._python_dispatch import TorchDispatchMode


class _PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def in_stages(function):
    """A dispatch mode would not see the one launch, so under a mode the layers take the stages."""

    def run(*args):
        with _PassThrough():
            return function(*args)

    return run


def by_each_path(function, device):
    return [function, in_stages(function)] if device == "cuda" else [function]
