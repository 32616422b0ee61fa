"""Calls that reach every kernel variant, for `make sanitize`. The sizes suit an H100's plans.

The data is made on the host and the results are copied back, so torch launches next to no kernel
and initcheck sees any element that ours left unwritten. The tools run one kernel at a time, so the
peer exchange has a group of one.
"""

import argparse
import dataclasses
import functools
import itertools
import os
import time

import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from tests.batch_norm.cases import Case, lay_out, sample_scales
from tests.group_norm import cases as group_norm
from tests.group_norm.cases import OPERANDS, PLAIN, GroupCase
from tests.row_norm.cases import BROADCAST, RowCase, call, make_operands

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

# Each of the two sets has kernels of its own.
BASIC = {
    "relu": nn.ReLU(),
    "leaky_relu": nn.LeakyReLU(0.2),
    "sign_flipping_leaky_relu": nn.LeakyReLU(-0.5),
    "silu": nn.SiLU(),
}
EXTENDED = {
    "relu6": "relu6",
    "hardswish": "hardswish",
    "gelu": "gelu",
    "gelu_tanh": nn.GELU("tanh"),
}
ACTIVATIONS = {None: None, **BASIC, **EXTENDED}

TRAVERSALS = {
    "columns, in one kernel": Case([(20, 16)]),
    "columns, folded and split, with rows left over": Case([(4003, 5)]),
    "columns of small planes": Case([(6, 7, 5)]),
    "columns, one element wide": Case([(2, 40, 5, 7)], layout="misaligned channels_last"),
    "planes of whole vectors": Case([(3, 5, 64)]),
    "ragged planes, aligned alike in every row": Case([(6, 8, 7, 7)]),
    "ragged planes that end inside a vector": Case([(3, 5, 33)]),
    "planes, one element wide": Case([(3, 5, 33)], layout="misaligned contiguous"),
    "planes that blocks share": Case([(3, 2, 8200)]),
    "columns that a cluster shares": Case([(3000, 72)]),
    "columns that more blocks share": Case([(7300, 72)]),
    "ragged planes that go on chip": Case([(2, 8, 131)]),
    "columns with a cross-block reduction in two levels": Case([(40_000, 32)]),
}


def batch_norm_cases():
    sets = [itertools.cycle(BASIC), itertools.cycle(EXTENDED)]
    for dtype in FP32, FP16, BF16:
        for case in TRAVERSALS.values():
            yield dataclasses.replace(case, dtype=dtype)
            for activations in sets:
                yield dataclasses.replace(case, dtype=dtype, activation=next(activations))
    for case, activations in itertools.product(TRAVERSALS.values(), sets):
        yield dataclasses.replace(case, dtype=BF16, activation=next(activations), residual=True)
    for layout in "contiguous", "channels_last":
        for options in (
            {"cumulative": True},
            {"training": False},
            {"training": False, "activation": "silu", "residual": True},
            {"training": False, "activation": "hardswish", "residual": True},
            {"affine": False},
            {"dtype": BF16, "parameter_dtype": BF16},
        ):
            yield Case([(3, 13, 7, 7)], layout=layout, **options)
        yield Case([(0, 8, 6, 6)], layout=layout, cumulative=True)
    yield Case([(2, 4, 17_000)], layout="misaligned contiguous")  # a map's larger batch


def scaled_cases():
    activations, dtypes = itertools.cycle([None, *BASIC]), itertools.cycle([FP32, FP16, BF16])
    whole_vectors_in_folded_rows = Case([(5, 3, 8, 9)], layout="channels_last")
    for case in *TRAVERSALS.values(), whole_vectors_in_folded_rows, Case([(0, 8, 6, 6)]):
        options = {"activation": next(activations), "sample_scale": next(dtypes)}
        yield dataclasses.replace(case, dtype=BF16, residual=True, **options)
    for dtype in FP32, FP16:
        yield Case([(6, 8, 7, 7)], dtype, training=False, residual=True, sample_scale=dtype)


def invertible_cases():
    for case in TRAVERSALS.values():
        yield dataclasses.replace(case, dtype=BF16, activation="leaky_relu", residual=True)


def masked_cases():
    activations, dtypes = itertools.cycle(ACTIVATIONS), itertools.cycle([FP32, FP16, BF16])
    for case in TRAVERSALS.values():
        yield dataclasses.replace(case, dtype=next(dtypes), activation=next(activations))
    for layout in "contiguous", "channels_last":
        yield Case([(3, 16, 7, 8)], BF16, layout=layout, activation="relu", residual=True)
        yield Case([(3, 13, 7, 7)], layout=layout, training=False)


def group_norm_cases():
    shapes_and_groups = [
        ((3, 32, 8, 8), 8),  # on chip, in one block
        ((2, 80, 7, 7), 8),  # ragged planes, and ten channels a group
        ((2, 12, 6, 6), 3),  # rows that aren't whole vectors
        ((1, 16, 96, 96), 2),  # blocks that share a group
        ((3, 15, 9, 9), 3),  # in stages, since a sample isn't whole vectors
        ((1, 1100, 4, 4), 1),  # in stages, for the channels of a group
        ((5, 24, 3, 3), 2),  # small planes
    ]
    layouts = "contiguous", "channels_last"
    activations = itertools.cycle([None, "silu", "gelu", "relu"])
    for (shape, groups), layout in itertools.product(shapes_and_groups, layouts):
        for dtype, out_dtype in (
            (FP32, None),
            (FP16, None),
            (BF16, None),
            (BF16, FP32),
            (FP32, FP16),
        ):
            options = {"activation": next(activations), "layout": layout}
            yield GroupCase(shape, groups, dtype, out_dtype, **options)
    for layout in layouts:
        fused = functools.partial(GroupCase, dtype=BF16, activation="silu", layout=layout)
        yield fused((2, 40, 8, 8), 4, layout=f"misaligned {layout}")
        yield fused((2, 40, 8, 8), 4, strided=True, dtypes=dict.fromkeys(OPERANDS, BF16))
        yield fused((2, 40, 8, 8), 4, frozen=("input",))
        yield fused((2, 40, 8, 8), 4, without=OPERANDS[1:])
        yield fused((300, 64, 4, 4), 32, without=PLAIN)  # many samples for the parameters' sums
        yield fused((2, 16, 96, 96), 2, without=PLAIN)  # the last sample's blocks add those up
        yield fused((3, 15, 9, 9), 3, without=PLAIN)  # and here the map's tail blocks do
        yield fused((2, 8, 6, 6))
        yield fused((0, 8, 6, 6), 2)
    yield GroupCase((7, 24), 3)


def row_norm_cases():
    for dtype, lanes in (BF16, 8), (FP16, 8), (FP32, 4), (BF16, 1):
        # Part of a warp, several warps, a cluster, and too wide for the chip.
        for rows, chunks in (37, 5), (3, 257), (3, 4099), (1, 65_537 if lanes == 1 else 32_769):
            shape = (rows, lanes * chunks)
            yield RowCase(shape, "layer", "dual", dtype=dtype)
            yield RowCase(shape, "layer", "single", dtype=dtype)
            yield RowCase(shape, "rms", "pre", dtype=dtype)
            if chunks < 1000:
                yield RowCase(shape, "layer", "pre", dtype=dtype)
                yield RowCase(shape, "rms", "single", dtype=dtype)
    # Enough rows for backward to reuse its ring and its sums' buffers: in a warp, block or cluster.
    for shape in (140_000, 1), (3200, 257), (200, 4097):
        yield RowCase(shape)
    for layout in "misaligned", "heads":
        yield RowCase((2, 3, 5, 64), form="post", layout=layout, parameter_layout="misaligned")
    yield RowCase((9, 264), dtype=BF16, options={"memory_efficient": True})
    yield RowCase((9, 264), "rms", "post", dtype=BF16, stream_dtype=FP32, parameter_dtype=FP32)
    yield RowCase((9, 264), "rms", dtype=BF16, options={"round_before_weight": True})
    yield RowCase((9, 264), without=("weight", "bias"))
    yield RowCase((0, 8), form="pre")


def gated_and_scaled_cases():
    def scaled(shape, pattern="b1d", norm="layer", form="pre", **details):
        return RowCase(shape, norm, form, broadcast=dict.fromkeys(BROADCAST, pattern), **details)

    def gated(shape, dtype=BF16, **options):
        return RowCase(shape, "rms", "gated", dtype=dtype, options=options)

    for dtype, lanes in (BF16, 8), (FP16, 8), (FP32, 4), (BF16, 1):
        for rows, chunks in (19, 5), (3, 257), (2, 4099), (1, 65_537 if lanes == 1 else 32_769):
            shape = (2, rows, lanes * chunks)
            yield gated(shape, dtype)
            yield gated(shape, dtype, gate_first=True)
            yield scaled(shape, dtype=dtype)
            if chunks < 1000:
                yield scaled(shape, norm="rms", form="post", dtype=dtype)
    for width in 264, 1024, 1152:  # a modulation alone, and threads with a chunk more
        yield scaled((2, 9, width), dtype=BF16)
        modulation = dict.fromkeys(("scale", "shift"), "b1d")
        yield RowCase((2, 9, width), dtype=BF16, broadcast=modulation, without=("weight", "bias"))
    # Backward reuses its ring, and a block takes several segments.
    yield from (gated((3200, 257)), scaled((2, 1600, 257)), scaled((140, 9, 264), dtype=BF16))
    for pattern in "d", "1td", "b11", "bt1":
        yield scaled((3, 10, 48), pattern, dtype=BF16, dtypes=dict.fromkeys(BROADCAST, FP32))
    yield scaled((20, 30, 16), "btd")  # too many short segments, so backward runs the plain kernel
    yield scaled((3, 10, 48), layouts=dict.fromkeys(BROADCAST, "sliced"))
    yield scaled((0, 10, 48))
    yield gated((9, 264), gate_first=True, group_size=88, sigmoid_gate=True)
    yield RowCase((9, 264), "rms", rms_bias=True, options={"group_size": 24})
    yield RowCase((9, 264), "rms", options={"variance_floor": 0.1}, row_sizes=(0, 1))


def in_place_cases():
    """Post-norm writes two outputs, which RMSNorm otherwise does only for two dtypes."""
    for dtype, width in (BF16, 264), (FP16, 264), (FP32, 264), (BF16, 263):
        yield RowCase((5, width), "rms", "post", dtype=dtype)
    yield RowCase((5, 264), "layer", "pre", layout="sliced", parameter_layout="every other")
    yield RowCase((2, 5, 264), "layer", "pre", broadcast=dict.fromkeys(BROADCAST, "b1d"))


def moved(tensor, device):
    """With its strides and its offset, by one copy of its whole buffer."""
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    buffer = tensor.as_strided((elements,), (1,), 0).to(device)
    return buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def run_batch_norm(case, device, **options):
    def random():
        return moved(lay_out(torch.randn(case.shapes[0]).to(case.dtype), case.layout), device)

    layer = syncnorm.SyncBatchNorm(
        case.channels,
        momentum=None if case.cumulative else 0.1,
        affine=case.affine,
        dtype=case.layer_dtype,
        activation=ACTIVATIONS[case.activation],
        **options,
    )
    layer.to(device).train(case.training)
    inputs = [random().requires_grad_() for _ in range(1 + case.residual)]
    scale = sample_scales(case)[0].to(device) if case.sample_scale else None
    output = layer._normalise(
        inputs[0], inputs[-1] if case.residual else None, layer.activation, scale
    )
    if case.residual:  # a second block, so that the first gets a shortcut's gradient
        output = layer(output, output)
    gradients = torch.autograd.grad(output, [*inputs, *layer.parameters()], random())
    return [output, *gradients, *layer.buffers()]


def run_masked(case, device):
    (shape,) = case.shapes
    x, grad = (lay_out(torch.randn(shape).to(case.dtype), case.layout) for _ in range(2))
    mask = torch.rand(shape[0], *shape[2:]) < 0.7
    x = moved(x.masked_fill_(~mask.unsqueeze(1), torch.nan), device).requires_grad_()
    layer = syncnorm.SyncBatchNorm(case.channels, activation=ACTIVATIONS[case.activation])
    layer.to(device).train(case.training)
    output = layer(x, x if case.residual else None, mask=mask.to(device))
    gradients = torch.autograd.grad(output, [x, *layer.parameters()], moved(grad, device))
    return [output, *gradients, *layer.buffers()]


def run_group_norm(case, device):
    operands = {name: moved(x, device) for name, x in group_norm.make_operands(case, "cpu").items()}
    grad = group_norm.lay_out(torch.randn(case.shape).to(case.output_dtype), case.layout)
    return group_norm.with_gradients(group_norm.call, case, operands, moved(grad, device)).values()


def moved_operands(case, device):
    return {name: moved(x, device) for name, x in make_operands(case, "cpu").items()}


def run_row_norm(case, device):
    operands = {name: x.requires_grad_() for name, x in moved_operands(case, device).items()}
    outputs = call(case, operands)
    grads = [torch.randn(case.shape).to(output.dtype).to(device) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, list(operands.values()), grads)]


def run_in_place(case, device):
    operands = moved_operands(case, device)
    return call(case, operands, out=operands["input"], residual_out=operands["residual"])


def run_all(device):
    """Yield each case, and whether its results are finite. The gaps in the inputs hold NaN."""
    one_launch = functools.partial(run_batch_norm, exchange="peer" if device == "cuda" else "auto")
    in_stages = functools.partial(run_batch_norm, exchange="collective")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for run, cases in (
            (one_launch, batch_norm_cases()),
            (in_stages, batch_norm_cases()),
            (in_stages, scaled_cases()),
            (functools.partial(one_launch, memory_efficient=True), invertible_cases()),
            (functools.partial(in_stages, memory_efficient=True), invertible_cases()),
            (run_masked, masked_cases()),
            (run_group_norm, group_norm_cases()),
            (run_in_place, in_place_cases()),
            (run_row_norm, row_norm_cases()),
            (run_row_norm, gated_and_scaled_cases()),
        ):
            for case in cases:
                yield case, all(each.detach().cpu().isfinite().all() for each in run(case, device))
    finally:
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--verbose", action="store_true", help="print each case as it ends")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    start, count = time.monotonic(), 0
    for count, (case, finite) in enumerate(run_all(arguments.device), 1):
        if arguments.verbose:
            print(f"{count:3} {time.monotonic() - start:5.1f} s  {case}", flush=True)
        if not finite:
            raise SystemExit(f"{case}: a result is not finite")
    print(f"{count} cases in {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    main()
