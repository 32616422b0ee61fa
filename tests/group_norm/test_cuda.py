"""What only group norm's CUDA kernels can get wrong."""

import dataclasses
import functools
import math

import pytest
import torch
from torch.testing import assert_close

import syncnorm
from tests.group_norm.cases import PLAIN, GroupCase, call, check, lay_out, make_operands
from tests.group_norm.conditioning import group_norm_errors
from tests.support.cuda_runs import kernels_of, on_a_large_gpu, run_side_by_side

pytestmark = pytest.mark.gpu

BF16, LAST = torch.bfloat16, "channels_last"

fused = functools.partial(GroupCase, dtype=BF16, activation="silu")
ONE_LAUNCH = {
    "one block": fused((4, 32, 8, 8), 8),
    "one block, channels last": fused((4, 32, 8, 8), 8, layout=LAST),
    "ragged planes": fused((3, 80, 35, 35), 8),
    "ten channels a group": fused((2, 320, 32, 32), 32, layout=LAST),
    "many blocks": fused((1, 128, 128, 128), 32),
    "many blocks, channels last": fused((1, 128, 64, 64), 32, layout=LAST),
    "one group": fused((2, 64, 56, 56), 1),
    "one launch in all": fused((16, 80, 16, 16), 8, without=PLAIN),
    "one launch in all, many blocks": fused((3, 320, 64, 64), 32, layout=LAST, without=PLAIN),
    "many waves": fused((40, 128, 64, 64), 32),
    "many waves, channels last": fused((40, 128, 64, 64), 32, layout=LAST),
    "many waves of small samples": fused((3000, 64, 4, 4), 16, layout=LAST),
    "instances": fused((2, 32, 24, 24, 24), 32, layout=LAST),
}
STAGES = {
    "misaligned": fused((3, 40, 32, 32), 4, layout="misaligned contiguous"),
    "misaligned, channels last": fused((3, 40, 32, 32), 4, layout="misaligned channels_last"),
    "odd samples": fused((3, 15, 45, 45), 3),
    "odd samples, channels last": fused((3, 15, 45, 45), 3, layout=LAST),
    "tiny planes": fused((70, 64, 2, 3), 4),
    "tiny planes, many samples": fused((9001, 128, 2), 4, without=PLAIN),
    "no plane": fused((300, 96), 3),
    "very many channels a group": fused((2, 70_000, 16), 1, layout=LAST),
    "a group beyond the chip": fused((1, 6, 2048, 2048), 1),
    "a sample beyond the chip": fused((2, 128, 512, 512), 32, layout=LAST),
}
PATHS = ONE_LAUNCH | STAGES

paths = pytest.mark.parametrize("path", PATHS)
some_paths = pytest.mark.parametrize(
    "path", ["one block", "many blocks", "many waves, channels last", "odd samples, channels last"]
)


def stepper(case):
    """A function that runs forward and backward, and the operands that it reads."""
    operands = {name: x.requires_grad_() for name, x in make_operands(case, "cuda").items()}
    grad = lay_out(torch.randn(case.shape, device="cuda", dtype=case.output_dtype), case.layout)

    def step():
        leaves = {name: x.detach().requires_grad_() for name, x in operands.items()}
        output = call(case, leaves)
        return [output.detach(), *torch.autograd.grad(output, list(leaves.values()), grad)]

    return step, operands


@paths
def test_each_path_against_float64(path):
    for options in (
        {},
        {"dtype": torch.float32, "activation": None, "without": PLAIN, "mean": 30.0},
        {"dtype": torch.float16, "out_dtype": torch.float32, "activation": "gelu"},
    ):
        check(dataclasses.replace(PATHS[path], **options), "cuda", group_norm_errors)
    torch.cuda.empty_cache()


@paths
def test_the_same_input_gives_the_same_bits(path):
    step, _ = stepper(PATHS[path])
    first = step()
    for _ in range(20):
        assert all(map(torch.equal, step(), first))


@on_a_large_gpu
@paths
def test_each_case_takes_its_path(path):
    _, names = kernels_of(stepper(PATHS[path])[0])
    assert sum("on_chip_kernel" in name for name in names) == 2 * (path in ONE_LAUNCH), names


@pytest.mark.parametrize("layout", ["contiguous", LAST])
@pytest.mark.parametrize("out_dtype", [None, "autocast"])
def test_nothing_is_copied_or_cast_under_autocast(layout, out_dtype):
    layer = syncnorm.GroupNorm(4, 40, activation="silu", out_dtype=out_dtype, device="cuda")
    x = lay_out(torch.randn(3, 40, 8, 8, device="cuda", dtype=BF16), layout).requires_grad_()
    projection = torch.randn(3, 80, 1, 1, device="cuda", dtype=BF16, requires_grad=True)
    scale, shift = projection.chunk(2, dim=1)
    grad = torch.randn_like(x, dtype=BF16 if out_dtype else torch.float32)

    def step():
        with torch.autocast("cuda", BF16):
            output = layer(x, scale=scale, shift=shift)
        return torch.autograd.grad(output, [x, scale, shift, *layer.parameters()], grad)

    (grad_input, *_), names = kernels_of(step)
    assert grad_input.stride() == x.stride()
    assert names
    assert all("syncnorm" in name or "Memset" in name for name in names), names


@some_paths
def test_two_streams_at_once_give_the_bits_of_a_serial_run(path):
    steps = [stepper(dataclasses.replace(PATHS[path], seed=seed))[0] for seed in range(2)]
    serial = [[each()] * 10 for each in steps]
    assert_close(run_side_by_side(steps, 10), serial, rtol=0, atol=0)


@some_paths
def test_a_graph_of_chained_norms_replays_as_eager(path):
    """Each kernel here may start while the one before it, which writes its input, still runs."""
    case = PATHS[path]
    operands = make_operands(case, "cuda")
    grad = torch.randn_like(operands["input"])

    def chain(pause):
        leaves = {name: x.detach().requires_grad_() for name, x in operands.items()}
        output = leaves["input"]
        for _ in range(3):
            output = call(case, leaves | {"input": pause(output)})
        return output.detach(), torch.autograd.grad(output, list(leaves.values()), grad)

    def pause(tensor):
        torch.cuda.synchronize()
        tensor.register_hook(lambda _: torch.cuda.synchronize())
        return tensor

    chain(pause)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda tensor: tensor)
    for _ in range(3):
        operands["input"].normal_()
        graph.replay()
        assert_close(replayed, chain(pause), rtol=0, atol=0)


def test_a_graph_updates_instance_norm_s_running_statistics():
    ours, theirs = (
        each.InstanceNorm2d(8, track_running_stats=True, device="cuda")
        for each in (syncnorm, torch.nn)
    )
    x, graph = torch.randn(3, 8, 6, 6, device="cuda"), torch.cuda.CUDAGraph()
    assert_close(ours(x), theirs(x))
    with torch.cuda.graph(graph):
        output = ours(x)
    for _ in range(2):
        x.normal_(2, 3)
        graph.replay()
        assert_close((output, ours.state_dict()), (theirs(x), theirs.state_dict()))


@some_paths
def test_the_current_stream_is_used_and_the_host_never_waits(path):
    step, operands = stepper(PATHS[path])
    expected, input = step(), operands["input"].detach()
    values = input.clone()
    input.zero_()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the zeros
            input.copy_(values)
            results = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["contiguous", LAST])
@pytest.mark.parametrize(
    ("shape", "groups", "dim"),
    [((2, 64, 32, 32), 32, 0), ((2, 15, 45, 45), 3, 0), ((1, 16, 64, 1024), 1, 2)],
    ids=["many samples", "many odd samples", "one group"],
)
def test_more_elements_than_32_bits_can_index(layout, shape, groups, dim):
    """Copies of a tensor, as further samples or within a plane, have that tensor's results."""
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    # One launch rounds an activation's gradient, and the stages don't.
    case = fused(shape, groups, layout=layout, without=PLAIN, activation=None)
    copies = 2**31 // math.prod(shape) + 3
    operands, grad = make_operands(case, "cuda"), torch.randn(shape, device="cuda", dtype=BF16)

    def tiled(tensor, count):
        sizes = [size * count if i == dim else size for i, size in enumerate(shape)]
        order = torch.channels_last if layout == LAST else torch.contiguous_format
        whole = torch.empty(sizes, dtype=BF16, device="cuda", memory_format=order)
        whole.unflatten(dim, (count, -1)).copy_(tensor.unsqueeze(dim))
        return whole

    def step(count):
        leaves = operands | {"input": tiled(operands["input"], count)}
        leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
        output = call(case, leaves)
        grads = torch.autograd.grad(output, list(leaves.values()), tiled(grad, count))
        return output.detach(), *grads

    expected, results = step(1), step(copies)
    for ours, theirs in zip(results[:2], expected[:2], strict=True):
        for extreme in torch.amin, torch.amax:  # of each element over its copies
            found = extreme(ours.unflatten(dim, (copies, -1)), dim)
            assert_close(found, theirs, rtol=2**-7, atol=1e-4)
    for ours, theirs in zip(results[2:], expected[2:], strict=True):
        assert_close(ours / copies, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())
    del results, ours
    torch.cuda.empty_cache()
