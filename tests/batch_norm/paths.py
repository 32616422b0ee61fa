"""On a GPU, a lone rank's batch norm takes one launch where it can. These reach the stages too."""

from torch.utils._python_dispatch import TorchDispatchMode


class _PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def in_stages(function):
    """One launch would pass a dispatch mode by, so under one the layers take the stages."""

    def run(*args):
        with _PassThrough():
            return function(*args)

    return run


def by_each_route(function, device):
    return [function, in_stages(function)] if device == "cuda" else [function]
