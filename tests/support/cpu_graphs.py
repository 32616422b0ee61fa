"""CUDA graphs for the CPU, so that tests without a GPU run all of `graphed` but `_graphed/cuda.py`.

As on a GPU, a capture has no effect and sends nothing, and it fails if the host reads a value. A
replay runs the recorded operators on the recorded memory, and none of the model's Python.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from syncnorm._graphed import cuda

_READ_BY_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _memory(tree):
    """Without autograd's records, and whatever becomes of the tensors later."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


def _without_running(operator, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
    shapes = operator(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda each: torch.ones_like(each, device="cpu"), shapes)


class _Recording(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls = []
        self.before = {}  # each storage's first contents, or None if the capture made it

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tags = getattr(operator, "tags", ())
        if _READ_BY_HOST.intersection(tags):
            raise RuntimeError("called a synchronizing operation")
        # `contiguous` is declared a view, but may copy.
        is_view = getattr(operator, "is_view", False) and operator.name() != "aten::contiguous"
        if is_view or torch.Tag.inplace_view in tags:
            return operator(*args, **kwargs)
        for storage in (tensor.untyped_storage() for tensor in _tensors((args, kwargs))):
            if storage not in self.before:
                self.before[storage] = storage.clone()
        inputs, random_state = _memory((args, kwargs)), torch.get_rng_state()
        if "batch_norm_joint" in operator.name():
            results = _without_running(operator, args, kwargs)
        else:
            results = operator(*args, **kwargs)
        torch.set_rng_state(random_state)
        for tensor in _tensors(results):
            self.before.setdefault(tensor.untyped_storage(), None)
        self.calls.append((operator, *inputs, _memory(_tensors(results))))
        return results

    def undo(self):
        for storage, contents in self.before.items():
            storage.fill_(0) if contents is None else storage.copy_(contents)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            results = operator(*args, **kwargs)
            if operator.namespace == "c10d":
                tree_leaves(results)[-1].wait()
            for own, result in zip(recorded, _tensors(results), strict=True):
                if own.data_ptr() != result.data_ptr():
                    own.copy_(result)


class CpuGraphs:
    DEVICE_TYPE = "cpu"
    generator = torch.default_generator
    side_stream = staticmethod(contextlib.nullcontext)

    def __init__(self, device):
        self._recordings = []

    @staticmethod
    def is_capturing():
        return False

    def capture(self, work, *, checks_waits):
        recording = _Recording()
        try:
            with recording:
                result = work()
        finally:
            recording.undo()
        self._recordings.append(recording)
        return result

    def replay(self, index):
        self._recordings[index].replay()

    def release(self):
        self._recordings.clear()


@contextlib.contextmanager
def graphs_on(device):
    """Makes `graphed` capture on the device. Gives a list that gains 0 with each replay of a
    forward, and 1 with each of a backward."""
    real = CpuGraphs if torch.device(device).type == "cpu" else cuda.Graphs
    replays = []

    class Counted(real):
        def replay(self, index):
            replays.append(index)
            super().replay(index)

    with mock.patch.object(cuda, "Graphs", Counted):
        yield replays
