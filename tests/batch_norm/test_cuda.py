"""What only the CUDA kernels can get wrong."""

import copy
import functools

import pytest
import torch
from torch.testing import assert_close

import syncnorm
from tests.batch_norm.cases import Case, check, check_alone, run_rank
from tests.batch_norm.compiling import forget_compiled_graphs
from tests.batch_norm.paths import in_stages
from tests.support.cuda_runs import (
    kernels_of,
    on_a_large_gpu,
    run_side_by_side,
    shape_beyond_the_chip,
)

pytestmark = pytest.mark.gpu

layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)


def random(shape, layout, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype).contiguous(memory_format=layout)


def step(layer, x, grad):
    x = x.detach().requires_grad_()
    output = layer(x)
    return [output.detach(), *torch.autograd.grad(output, [x, *layer.parameters()], grad)]


both_paths = pytest.mark.parametrize("step", [step, in_stages(step)], ids=["one launch", "stages"])


@layouts
@pytest.mark.parametrize(("batch", "side"), [(8, 3), (8, 7), (8, 56), (1, 65)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_what_fits_on_chip_takes_one_launch_each_way(layout, batch, side, dtype):
    layer = syncnorm.SyncBatchNorm(64, device="cuda", activation="relu", momentum=None)
    x, grad = (random((batch, 64, side, side), layout, dtype) for _ in range(2))
    step(layer, x, grad)
    _, names = kernels_of(lambda: step(layer, x, grad))
    assert ["on_chip_kernel" in name for name in names] == [True, True], names


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("exchange", ["auto", "local"])
def test_so_does_a_compiled_layer(alone_on, exchange):
    layer = syncnorm.SyncBatchNorm(64, device="cuda", activation="relu", exchange=exchange)
    forget_compiled_graphs()
    compiled = torch.compile(layer, fullgraph=True)
    x, grad = (random((8, 64, 7, 7), torch.channels_last) for _ in range(2))
    step(compiled, x, grad)
    results, names = kernels_of(lambda: step(compiled, x, grad))
    assert ["on_chip_kernel" in name for name in names] == [True, True], names
    assert layer.num_batches_tracked == 2
    assert_close(results, step(layer, x, grad), rtol=0, atol=0)


@on_a_large_gpu
def test_channels_take_turns_on_chip_where_they_can():
    layer = syncnorm.SyncBatchNorm(256, device="cuda")
    for layout, on_chip in (torch.contiguous_format, 2), (torch.channels_last, 0):
        x = random((128, 256, 64, 64), layout)
        _, names = kernels_of(functools.partial(step, layer, x, x))
        assert sum("on_chip_kernel" in name for name in names) == on_chip, names


@pytest.mark.parametrize(
    ("dtype", "activation"),
    [
        (torch.float32, None),
        (torch.float32, "silu"),
        (torch.bfloat16, "relu"),
        (torch.bfloat16, "relu6"),
        (torch.float32, "gelu"),
    ],
    ids=str,
)
def test_columns_that_outgrow_the_chip_and_l2_take_the_stages(dtype, activation):
    case = Case([shape_beyond_the_chip(dtype)], dtype, activation=activation)
    results, names = kernels_of(lambda: run_rank(case, 0, "cuda"))
    assert sum("reduce_columns_kernel" in name for name in names) == 2, names
    check(case, [results], "cuda")


@on_a_large_gpu
@pytest.mark.parametrize("shape", [(2100, 256), (1501, 72), (777, 2048)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_cluster_merges_a_small_inputs_sums_with_no_second_kernel(shape, dtype):
    case = Case([shape], dtype, activation="relu", residual=True)
    results, names = kernels_of(lambda: in_stages(run_rank)(case, 0, "cuda"))
    assert sum("reduce_columns_kernel" in name for name in names) == 2, names
    assert not any("finish_kernel" in name for name in names), names
    check(case, [results], "cuda")


@layouts
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("channels", "step"), [(65, step), (64, in_stages(step))], ids=["awkward size", "dispatch mode"]
)
def test_our_staged_kernels_do_all_the_work(layout, training, dtype, channels, step):
    layer = syncnorm.SyncBatchNorm(channels, device="cuda").train(training)
    x, grad = (random((3, channels, 7, 7), layout, dtype) for _ in range(2))
    _, names = kernels_of(lambda: step(layer, x, grad))
    assert all("syncnorm::kernels" in name for name in names), names
    passes = ["OutputPass", "ParameterGradientPass", "DataGradientPass"]
    for name in passes + ["StatisticsPass"] * training:
        assert any(name in kernel for kernel in names), names


@both_paths
@layouts
def test_the_same_input_gives_the_same_bits(layout, step):
    layer = syncnorm.SyncBatchNorm(24, device="cuda")
    x, grad = (random((16, 24, 57, 57), layout, torch.float32) for _ in range(2))
    first = step(layer, x, grad)
    for _ in range(100):
        assert_close(step(layer, x, grad), first, rtol=0, atol=0)


@both_paths
@layouts
def test_two_streams_at_once_give_the_bits_of_a_serial_run(layout, step):
    """Few channels are split over blocks, so each stream has partial sums to keep apart."""
    layers = [syncnorm.SyncBatchNorm(8, momentum=None, device="cuda") for _ in range(2)]
    twins = copy.deepcopy(layers)
    data = [[random((16, 8, 57, 57), layout) for _ in range(2)] for _ in layers]
    steps, twin_steps = (
        [functools.partial(step, layer, *own) for layer, own in zip(each, data, strict=True)]
        for each in (layers, twins)
    )
    serial = [[each() for _ in range(20)] for each in twin_steps]
    assert_close(run_side_by_side(steps, 20), serial, rtol=0, atol=0)
    for layer, twin in zip(layers, twins, strict=True):
        assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        Case([(65_536, 10)]),
        Case([(65_536, 10)], torch.float16, training=False),
        Case([(65_536, 3, 2, 2)]),
        Case([(65_536, 3, 2, 2)], torch.bfloat16, layout="channels_last"),
        Case([(65_536, 2, 3, 11)], torch.bfloat16),  # traversed as planes
    ],
    ids=str,
)
def test_a_batch_longer_than_a_grids_second_dimension(case):
    check_alone(case, "cuda")


@both_paths
def test_graphs_captured_on_one_stream_replay_side_by_side(step):
    layers = [syncnorm.SyncBatchNorm(32, device="cuda") for _ in range(2)]
    data = [[random((8, 32, 28, 28), torch.channels_last) for _ in range(2)] for _ in layers]
    expected = [step(layer, *own) for layer, own in zip(layers, data, strict=True)]

    def replayer(layer, own):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step(layer, *own)
        return lambda: (graph.replay(), [each.clone() for each in results])[1]

    replayed = run_side_by_side(list(map(replayer, layers, data)), 50)
    assert_close(replayed, [[own] * 50 for own in expected], rtol=0, atol=0)


def test_destroyed_graphs_leave_no_memory_behind():
    layer, x = syncnorm.SyncBatchNorm(32, device="cuda"), random((8, 32, 9, 9), torch.channels_last)
    free = []
    for _ in range(200):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), torch.no_grad():
            layer(x)
        graph.replay()
        del graph
        free.append(torch.cuda.mem_get_info()[0])
    # The median, since other processes may be using the GPU.
    assert torch.tensor(free).diff().median() == 0


@both_paths
@layouts
def test_a_graph_of_chained_layers_replays_as_eager(layout, step):
    """Each kernel here may start while the one before it, which writes its input, still runs."""
    model = torch.nn.Sequential(
        *(syncnorm.SyncBatchNorm(32, momentum=None, activation="silu") for _ in range(6))
    ).cuda()
    eager = copy.deepcopy(model)
    for layer in eager:
        layer.register_forward_hook(lambda *_: torch.cuda.synchronize())
        layer.register_full_backward_hook(lambda *_: torch.cuda.synchronize())
    x, grad = (random((16, 32, 28, 28), layout) for _ in range(2))
    step(copy.deepcopy(model), x, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(model, x, grad)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_close(replayed, step(eager, x, grad), rtol=0, atol=0)
    assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)


@both_paths
def test_the_current_stream_is_used(step):
    layer = syncnorm.SyncBatchNorm(16, device="cuda")
    values, grad = (random((8, 16, 32, 32), torch.channels_last) for _ in range(2))
    expected = step(layer, values, grad)
    x = torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the zeros
        results = step(layer, x.copy_(values), grad)
    torch.cuda.synchronize()
    assert_close(results, expected, rtol=0, atol=0)


@layouts
def test_more_elements_than_32_bits_can_index(layout):
    """Copies of one small batch have that batch's statistics, and so its output and gradient."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    shape = (4, 6, 33, 33)
    copies = 2**31 // torch.Size(shape).numel() + 100
    layer = syncnorm.SyncBatchNorm(6, device="cuda")
    small = [random(shape, layout) for _ in range(2)]
    large = [
        torch.empty((4 * copies, *shape[1:]), device="cuda", dtype=x.dtype, memory_format=layout)
        for x in small
    ]
    for source, target in zip(small, large, strict=True):
        target.unflatten(0, (copies, 4)).copy_(source)
    expected, results = step(layer, *small), step(layer, *large)
    for ours, theirs in zip(results[:2], expected[:2], strict=True):
        for extreme in torch.aminmax(ours.unflatten(0, (copies, 4)), dim=0):
            assert_close(extreme, theirs)
    for ours, theirs in zip(results[2:], expected[2:], strict=True):
        assert_close(ours / copies, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())
