"""What only the row norms' CUDA kernels can get wrong."""

import dataclasses
import functools

import pytest
import torch
from torch.testing import assert_close

from syncnorm import functional as F
from tests.row_norm.cases import BROADCAST, RowCase, call, lay_out, make_operands
from tests.support.cuda_runs import kernels_of, run_side_by_side

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
forms = pytest.mark.parametrize("form", ["single", "pre", "post", "dual"])


def scaled(shape, pattern="b1d"):
    broadcast = dict.fromkeys(BROADCAST, pattern)
    dtypes = dict.fromkeys(BROADCAST, torch.float32)  # which hides no difference in their sums
    return RowCase(shape, form="pre", dtype=BF16, broadcast=broadcast, dtypes=dtypes)


def gated(shape, **options):
    return RowCase(
        shape, "rms", "gated", dtype=BF16, parameter_dtype=torch.float32, options=options
    )


WITH_OPTIONS = {
    "few segments": scaled((5, 700, 1152)),
    "many segments": scaled((300, 8, 1024)),
    "a scale for each token": scaled((20, 30, 64), "btd"),
    "scaled in a cluster": scaled((2, 9, 65536)),
    "scaled beyond the chip": scaled((2, 2, 300_008)),
    "gate last": gated((20_000, 128)),
    "gate first, in groups": gated((900, 4096), gate_first=True, group_size=512),
    "gated in a cluster": gated((30, 65536), gate_first=True),
}
with_options = pytest.mark.parametrize("case", WITH_OPTIONS.values(), ids=list(WITH_OPTIONS))


def leaves(case):
    return {name: x.requires_grad_() for name, x in make_operands(case, "cuda").items()}


def step(case, operands, grad):
    outputs = call(case, operands)
    gradients = torch.autograd.grad(outputs, list(operands.values()), [grad] * len(outputs))
    return [*(output.detach() for output in outputs), *gradients]


@forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_one_kernel_forward_and_two_backward_with_no_copy_of_strided_rows(form, dtype, autocast):
    case = RowCase((2, 4, 9, 64), form=form, dtype=dtype, layout="heads")
    operands = leaves(case)
    with torch.autocast("cuda", BF16, enabled=autocast):
        outputs, forward = kernels_of(lambda: call(case, operands))
    grads = [lay_out(torch.randn_like(output), "heads") for output in outputs]
    _, backward = kernels_of(lambda: torch.autograd.grad(outputs, list(operands.values()), grads))
    assert (len(forward), len(backward)) == (1, 2), forward + backward
    assert all("syncnorm::kernels::row_norm" in name for name in forward + backward)


@pytest.mark.parametrize(
    "case",
    [scaled((4, 32, 256)), gated((64, 256)), gated((64, 256), gate_first=True, group_size=64)],
)
def test_the_options_take_one_kernel_forward_with_no_copy_of_a_projections_chunks(case):
    operands = leaves(
        dataclasses.replace(case, layouts=dict.fromkeys([*BROADCAST, "gate"], "sliced"))
    )
    _, names = kernels_of(lambda: call(case, operands))
    assert len(names) == 1, names
    assert "syncnorm::kernels::row_norm" in names[0]


@with_options
def test_the_options_give_the_same_bits_again_and_in_a_graph(case):
    operands, grad = make_operands(case, "cuda"), torch.randn(case.shape, device="cuda", dtype=BF16)

    def run():  # on new leaves, since an old one's autograd node belongs to another stream
        return step(case, {name: x.detach().requires_grad_() for name, x in operands.items()}, grad)

    first = run()
    for _ in range(20):
        assert all(map(torch.equal, run(), first))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    for _ in range(2):
        for tensor in grad, *operands.values():
            tensor.normal_()
        graph.replay()
        assert all(map(torch.equal, replayed, run()))


@pytest.mark.parametrize("post_norm", [False, True])
@pytest.mark.parametrize("shape", [(8, 4096), (2, 1_000_000)], ids=str)
@pytest.mark.parametrize("parameter_layout", ["contiguous", "every other"])
def test_in_place_allocates_nothing(post_norm, shape, parameter_layout):
    case = RowCase(
        shape, form="pre", dtype=BF16, layout="sliced", parameter_layout=parameter_layout
    )
    operands = make_operands(case, "cuda")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    F.add_layer_norm_(**operands, post_norm=post_norm)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.parametrize("shape", [(20_000, 128), (900, 5120), (200, 65536), (9, 300_000)], ids=str)
def test_the_same_input_gives_the_same_bits(shape):
    case = RowCase(shape, form="pre", dtype=BF16, parameter_dtype=torch.float32)
    operands, grad = leaves(case), torch.randn(shape, device="cuda", dtype=BF16)
    first = step(case, operands, grad)
    for _ in range(100):
        assert all(map(torch.equal, step(case, operands, grad), first))


@pytest.mark.parametrize("shape", [(600, 512), (6, 32768), (2, 300_000)], ids=str)
def test_two_streams_at_once_give_the_bits_of_a_serial_run(shape):
    case = RowCase(shape, form="pre", dtype=BF16, parameter_dtype=torch.float32)
    grads = [torch.randn(shape, device="cuda", dtype=BF16) for _ in range(2)]
    steps = [functools.partial(step, case, leaves(case), grad) for grad in grads]
    serial = [[each()] * 20 for each in steps]
    assert_close(run_side_by_side(steps, 20), serial, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4096, 512), (64, 65536), (4, 300_000)], ids=str)
def test_a_graph_of_chained_norms_replays_as_eager(shape):
    """Each kernel here may start while the one before it, which writes its input, still runs."""
    x, grad = (torch.randn(shape, device="cuda", dtype=BF16) for _ in range(2))
    weight = torch.randn(shape[-1], device="cuda")

    def chain(pause):
        y, w = x.detach().requires_grad_(), weight.detach().requires_grad_()
        inputs, stream = (y, w), None
        for _ in range(3):
            y, stream = F.add_rms_norm(pause(y), stream, w)
            y = F.layer_norm(pause(y), shape[-1], w)
        return y.detach(), torch.autograd.grad(y, inputs, grad)

    def pause(tensor):
        torch.cuda.synchronize()
        tensor.register_hook(lambda _: torch.cuda.synchronize())
        return tensor

    chain(pause)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda tensor: tensor)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_close(replayed, chain(pause), rtol=0, atol=0)


def test_the_current_stream_is_used_and_the_host_never_waits():
    case = RowCase((64, 512), form="pre")
    operands, grad = leaves(case), torch.randn(case.shape, device="cuda")
    expected, values = step(case, operands, grad), operands["input"].detach().clone()
    operands["input"].detach().zero_()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the zeros
            operands["input"].detach().copy_(values)
            results = step(case, operands, grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(6, 24), (3, 4104), (2, 40_000)], ids=str)
def test_more_elements_than_32_bits_can_index(shape):
    """Copies of a few rows have those rows' results."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    case = RowCase(shape, dtype=BF16, parameter_dtype=torch.float32)
    copies = 2**31 // torch.Size(shape).numel() + 100
    operands, grad = leaves(case), torch.randn(shape, device="cuda", dtype=BF16)
    expected = step(case, operands, grad)
    operands["input"] = operands["input"].detach().repeat(copies, 1, 1).requires_grad_()
    results = step(case, operands, grad.repeat(copies, 1, 1))
    for ours, theirs in zip(results[:2], expected[:2], strict=True):
        assert (ours == ours[0]).all()
        assert_close(ours[0], theirs)
    for ours, theirs in zip(results[2:], expected[2:], strict=True):
        assert_close(ours / copies, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())
    del operands, results, ours
    torch.cuda.empty_cache()
