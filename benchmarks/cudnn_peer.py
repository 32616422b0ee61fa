"""cuDNN's graph-API norms as autograd functions, to time beside syncnorm's.

Written for nvidia-cudnn-frontend 1.23.0 and the cuDNN that torch brings. Run each shape forward
and backward before capturing it: that builds its plans, times them, and keeps the fastest.
Inside `only_building()` the timing is put off, so that several processes can build at once.
"""

import contextlib
import functools
import statistics
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import cudnn  # isort: skip  # after torch, which loads libcudnn and libcudart

EPS = 1e-5
MOMENTUM = 0.1
PLANS = 8  # of cuDNN's heuristics, from the top
TRIALS = 7
FLUSHED_BYTES = 1 << 30

# By name. A vector named `row_*` has a value for each row, and any other one for each channel.
Tensors = dict[str, Tensor]
# Adds one operation to a graph, given its inputs by name, and returns its results.
Define = Callable[..., list[Any]]

_lock = threading.Lock()  # backward runs on another thread, and a handle has one stream at a time
_graphs: dict[tuple[object, ...], "_Graph"] = {}
_only_building = threading.Event()


@contextlib.contextmanager
def only_building() -> Iterator[None]:
    _only_building.set()
    try:
        yield
    finally:
        _only_building.clear()


@functools.cache
def _handle(device: torch.device) -> int:
    with torch.cuda.device(device):
        handle: int = cudnn.create_handle()
    return handle


@functools.cache
def _scalar(value: float) -> Tensor:
    """A host scalar, which cuDNN passes by value."""
    return torch.full((1, 1, 1, 1), value, dtype=torch.float32, device="cpu")


def _geometry(name: str, tensor: Tensor) -> tuple[list[int], list[int]]:
    """The four sizes and NHWC strides by which cuDNN knows a dense tensor."""
    sizes = [1, 1, 1, 1]
    if tensor.dim() == 1:
        sizes[0 if name.startswith("row_") else 1] = tensor.numel()
    else:
        sizes[: tensor.dim()] = tensor.shape
    _, c, h, w = sizes
    return sizes, [h * w * c, 1, w * c, c]


class _Graph:
    """One operation at one shape."""

    def __init__(self, define: Define, inputs: Tensors, outputs: Tensors) -> None:
        self.device = inputs["x"].device
        self.handle = _handle(self.device)
        self.graph = graph = cudnn.pygraph(
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=self.handle,
        )
        self.nodes = {}
        for name, tensor in inputs.items():
            sizes, strides = _geometry(name, tensor)
            self.nodes[name] = graph.tensor(
                name=name,
                dim=sizes,
                stride=strides,
                data_type=tensor.dtype,
                is_pass_by_value=name in ("eps", "momentum"),
            )
        results = [node for node in define(graph, **self.nodes) if node is not None]
        for (name, tensor), node in zip(outputs.items(), results, strict=True):
            sizes, strides = _geometry(name, tensor)
            node.set_output(True).set_dim(sizes).set_stride(strides).set_data_type(tensor.dtype)
            self.nodes[name] = node
        graph.validate()
        self.workspace_bytes = self._build_plans()
        if not self.workspace_bytes:
            raise RuntimeError(f"cuDNN built no plan for {tuple(inputs['x'].shape)}")
        self.uids = {name: node.get_uid() for name, node in self.nodes.items()}
        self.fastest: int | None = None

    def plan_for(self, tensors: Tensors) -> int:
        if _only_building.is_set():
            return min(self.workspace_bytes)
        if self.fastest is None:
            # The trials must not advance the caller's running statistics.
            trial = {name: t.clone() if "running" in name else t for name, t in tensors.items()}
            self.fastest = min(self.workspace_bytes, key=lambda at: self._milliseconds(trial, at))
        return self.fastest

    def _build_plans(self) -> dict[int, int]:
        """The workspace's bytes, by the index of each plan that could be built."""
        graph = self.graph
        self._use_current_stream()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        workspace_bytes = {}
        for index in range(graph.get_execution_plan_count()):
            try:
                graph.build_plan_at_index(index)
            except cudnn.cudnnGraphNotSupportedError:
                continue
            workspace_bytes[index] = graph.get_workspace_size_plan_at_index(index)
            if len(workspace_bytes) == PLANS:
                break
        return workspace_bytes

    def _milliseconds(self, tensors: Tensors, plan: int) -> float:
        """With a cold L2. Clearing it also keeps the GPU busy while the host launches."""
        flush = torch.empty(FLUSHED_BYTES, dtype=torch.uint8, device=self.device)
        marks = [
            [torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(1 + TRIALS)
        ]
        for start, end in marks:
            flush.zero_()
            start.record()
            self.execute(tensors, plan)
            end.record()
        marks[-1][1].synchronize()
        times: list[float] = [start.elapsed_time(end) for start, end in marks[1:]]
        return statistics.median(times)

    def execute(self, tensors: Tensors, plan: int) -> None:
        # Allocated in each call, so that it belongs to this stream, or to a capturing graph's pool.
        size = max(self.workspace_bytes[plan], 16)
        workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._use_current_stream()
        pointers = {self.uids[name]: tensor.data_ptr() for name, tensor in tensors.items()}
        self.graph.execute_plan_at_index(pointers, workspace.data_ptr(), plan, handle=self.handle)

    def _use_current_stream(self) -> None:
        stream = torch.cuda.current_stream(self.device)
        cudnn.set_stream(handle=self.handle, stream=stream.cuda_stream)


def _run(define: Define, inputs: Tensors, outputs: Tensors) -> None:
    """`outputs` are in the order of `define`'s results."""
    x = inputs["x"]
    key = (define, x.shape, x.dtype, inputs["w"].dtype, x.device)
    with _lock, torch.cuda.device(x.device):
        if key not in _graphs:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"run the shape {tuple(x.shape)} once before capturing it")
            _graphs[key] = _Graph(define, inputs, outputs)
        _graphs[key].execute(inputs | outputs, _graphs[key].plan_for(inputs | outputs))


def _batch_forward(graph: Any, **nodes: Any) -> Any:
    return graph.batchnorm(
        input=nodes["x"],
        scale=nodes["w"],
        bias=nodes["b"],
        in_running_mean=nodes["running_mean"],
        in_running_var=nodes["running_var"],
        epsilon=nodes["eps"],
        momentum=nodes["momentum"],
    )


def _batch_backward(graph: Any, dy: Any, x: Any, w: Any, mean: Any, rstd: Any) -> Any:
    return graph.batchnorm_backward(grad=dy, input=x, scale=w, mean=mean, inv_variance=rstd)


def _layer_forward(graph: Any, x: Any, w: Any, b: Any, eps: Any) -> Any:
    training = cudnn.norm_forward_phase.TRAINING
    return graph.layernorm(norm_forward_phase=training, input=x, scale=w, bias=b, epsilon=eps)


def _layer_backward(graph: Any, dy: Any, x: Any, w: Any, row_mean: Any, row_rstd: Any) -> Any:
    return graph.layernorm_backward(grad=dy, input=x, scale=w, mean=row_mean, inv_variance=row_rstd)


def _rms_forward(graph: Any, x: Any, w: Any, eps: Any) -> Any:
    training = cudnn.norm_forward_phase.TRAINING
    return graph.rmsnorm(norm_forward_phase=training, input=x, scale=w, epsilon=eps)


def _rms_backward(graph: Any, dy: Any, x: Any, w: Any, row_rstd: Any) -> Any:
    return graph.rmsnorm_backward(grad=dy, input=x, scale=w, inv_variance=row_rstd, has_dbias=False)


def _check(x: Tensor, dims: int, dtype: torch.dtype, *vectors: Tensor) -> None:
    """cuDNN gets bare pointers, so any other layout or dtype would be misread without a word."""
    layout = torch.channels_last if dims == 4 else torch.contiguous_format
    is_dense = x.dim() == dims and x.is_contiguous(memory_format=layout)
    if not is_dense or x.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"x must be {dims}-D, {layout} and of 16 bits")
    wanted = x.shape[1:2], (1,), dtype, x.device
    if any((each.shape, each.stride(), each.dtype, each.device) != wanted for each in vectors):
        raise ValueError(f"parameters must be dense {dtype} vectors of {x.size(1)} on {x.device}")
    if not x.is_cuda or any(each.data_ptr() % 16 for each in (x, *vectors)):
        raise ValueError("tensors must be on the GPU and start on 16 bytes")


def _for_each_row(x: Tensor) -> Tensor:
    return x.new_empty(len(x), dtype=torch.float32)


def _empty_like(**tensors: Tensor) -> Tensors:
    return {name: torch.empty_like(tensor) for name, tensor in tensors.items()}


class BatchNorm(torch.autograd.Function):
    """In training, of a channels_last input of 16 bits. The vectors are float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        _check(x, 4, torch.float32, w, b, mean, var)
        results = _empty_like(y=x, mean=w, rstd=w)
        inputs = {"x": x, "w": w, "b": b, "running_mean": mean, "running_var": var}
        _run(
            _batch_forward,
            inputs | {"eps": _scalar(EPS), "momentum": _scalar(MOMENTUM)},
            results | {"next_running_mean": mean, "next_running_var": var},
        )
        ctx.save_for_backward(x, w, results["mean"], results["rstd"])
        return results["y"]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w, mean, rstd = ctx.saved_tensors
        dy, grads = dy.contiguous(memory_format=torch.channels_last), _empty_like(dx=x, dw=w, db=w)
        _run(_batch_backward, {"dy": dy, "x": x, "w": w, "mean": mean, "rstd": rstd}, grads)
        return *grads.values(), None, None


class LayerNorm(torch.autograd.Function):
    """Of a matrix of 16 bits. The vectors have its dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        _check(x, 2, x.dtype, w, b)
        y, mean, rstd = torch.empty_like(x), _for_each_row(x), _for_each_row(x)
        inputs = {"x": x, "w": w, "b": b, "eps": _scalar(EPS)}
        _run(_layer_forward, inputs, {"y": y, "row_mean": mean, "row_rstd": rstd})
        ctx.save_for_backward(x, w, mean, rstd)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        x, w, mean, rstd = ctx.saved_tensors
        inputs = {"dy": dy.contiguous(), "x": x, "w": w, "row_mean": mean, "row_rstd": rstd}
        _run(_layer_backward, inputs, grads := _empty_like(dx=x, dw=w, db=w))
        return tuple(grads.values())


class RMSNorm(torch.autograd.Function):
    """Of a matrix of 16 bits. The weight has its dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        _check(x, 2, x.dtype, w)
        y, rstd = torch.empty_like(x), _for_each_row(x)
        _run(_rms_forward, {"x": x, "w": w, "eps": _scalar(EPS)}, {"y": y, "row_rstd": rstd})
        ctx.save_for_backward(x, w, rstd)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        x, w, rstd = ctx.saved_tensors
        inputs = {"dy": dy.contiguous(), "x": x, "w": w, "row_rstd": rstd}
        _run(_rms_backward, inputs, grads := _empty_like(dx=x, dw=w))
        return tuple(grads.values())
