"""GPU time of one batch norm layer, forward plus backward, as a multiple of the memory floor."""

import argparse
import contextlib
import importlib.util
import itertools
import operator
import statistics
from collections.abc import Sequence

import torch
from torch import nn

import syncnorm
from graph_timing import Step, as_step, floor_step, microseconds, random_pair, rotating_inputs
from harness import nccl_group_of_one, print_header, print_row, shapes
from precompile import precompiled
from syncnorm._cli.speed import TorchSyncBatchNorm
from syncnorm._exchange.groups import Exchange

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
TABLES = ("awkward", "masked", "resnet")
ROUTES: dict[str, Exchange] = {"syncnorm collective": "collective", "syncnorm peer": "peer"}
COMPILED = "compiled nn.BatchNorm2d"
CUDNN = "cuDNN"

Case = tuple[tuple[int, ...], str]  # a shape, and a layout's name


def cases(section: str) -> list[Case]:
    return list(itertools.product(shapes(section), LAYOUTS))


def layer_step(layer: nn.Module, compiled: bool = False, **options: object) -> Step:
    parameters: list[torch.Tensor] = list(layer.cuda().parameters())
    forward = torch.compile(layer, dynamic=False) if compiled else layer
    return as_step(lambda x, *_: forward(x, **options), parameters, backward=True)


def compiled_step(channels: int) -> Step:
    torch.compiler.reset()  # past its limit of recompilations, Dynamo would run the layer eagerly
    return layer_step(nn.BatchNorm2d(channels), compiled=True)


def cudnn_step(channels: int) -> Step:
    import cudnn_peer

    layer = nn.BatchNorm2d(channels).cuda()
    running = layer.running_mean, layer.running_var
    return as_step(
        lambda *operands: cudnn_peer.BatchNorm.apply(*operands, *running),
        list(layer.parameters()),
        backward=True,
    )


def run_compiled_once(case: Case) -> None:
    shape, layout = case
    compiled_step(shape[1])(*random_pair(shape, LAYOUTS[layout]))


def contenders(channels: int, with_compile: bool) -> dict[str, Step]:
    steps: dict[str, Step] = {"floor": floor_step}
    for name, exchange in ROUTES.items():
        named = nn.Sequential(nn.BatchNorm2d(channels)).cuda()  # so that its tag is checked
        steps[name] = layer_step(syncnorm.convert(named, exchange=exchange))
    steps["nn.SyncBatchNorm"] = layer_step(TorchSyncBatchNorm(channels))
    steps["nn.BatchNorm2d"] = layer_step(nn.BatchNorm2d(channels))
    if with_compile:
        steps[COMPILED] = compiled_step(channels)
    return steps


def print_summary(multiples: dict[str, list[float]], over_cudnn: Sequence[float] = ()) -> None:
    """cuDNN has no mean, since it runs only some of the cases."""
    blank = [""] if over_cudnn else []
    means = (f"**{statistics.geometric_mean(values):.3f}**" for values in multiples.values())
    print_row("geometric mean", "", "", *means, *blank)
    if rival := multiples.get(COMPILED):
        wins = (
            f"**{sum(map(operator.lt, values, rival))} of {len(rival)}**" if name in ROUTES else ""
            for name, values in multiples.items()
        )
        print_row("ahead of compiled", "", "", *wins, *blank)
    if over_cudnn:
        blanks = [""] * (2 + len(multiples))
        print_row("best route over cuDNN, at worst", *blanks, f"**{max(over_cudnn):.3f}**")


def measure_section(section: str, table: str, *, with_compile: bool, with_cudnn: bool) -> None:
    multiples: dict[str, list[float]] = {}
    over_cudnn = []
    for shape, layout in cases(section):
        inputs = rotating_inputs(shape, LAYOUTS[layout])
        steps = contenders(shape[1], with_compile)
        times = {name: microseconds(step, inputs) for name, step in steps.items()}
        floor = times.pop("floor")
        if not multiples:
            print_header("shape", "layout", "floor, µs", *times, *[CUDNN] * with_cudnn, table=table)
        for name, time in times.items():
            multiples.setdefault(name, []).append(time / floor)
        if with_cudnn and layout == "channels_last":  # the only layout that its peer takes
            times[CUDNN] = microseconds(cudnn_step(shape[1]), inputs)
            over_cudnn.append(min(times[name] for name in ROUTES) / times[CUDNN])
        cells = [f"{time:.1f} ({time / floor:.2f})" for time in times.values()]
        print_row(
            shape, layout, f"{floor:.1f}", *cells, *[""] * (with_cudnn and CUDNN not in times)
        )
    print_summary(multiples, over_cudnn)


def measure_masks() -> None:
    """Each call takes the stages. The last column pads the rows by a quarter on average."""
    columns = "no mask, µs", "nothing masked", "padded"
    print_header("shape", "layout", *columns, table="masked")
    for batch, channels, length in shapes("batch_norm_masked"):
        named = nn.Sequential(nn.BatchNorm1d(channels)).cuda()
        layer = syncnorm.convert(named, exchange="collective")[0]
        lengths = torch.linspace(length / 2, length, batch, device="cuda")
        padded = torch.arange(length, device="cuda") < lengths[:, None]
        layouts = {"(N, C, L)": (batch, channels, length), "(N * L, C)": (batch * length, channels)}
        for layout, shape in layouts.items():
            inputs = rotating_inputs(shape)
            mask = padded.view(shape[0], *shape[2:])
            plain, *masked = (
                microseconds(layer_step(layer, mask=each), inputs)
                for each in (None, torch.ones_like(mask), mask)
            )
            cells = (f"{time:.1f} ({time / plain:.2f})" for time in masked)
            print_row((batch, channels, length), layout, f"{plain:.1f}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile (slow)")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES, help="only these")
    arguments = parser.parse_args()
    with_compile, with_cudnn = not arguments.no_compile, bool(importlib.util.find_spec("cudnn"))
    with nccl_group_of_one("triton", "nvidia-cudnn-frontend"), contextlib.ExitStack() as stack:
        # These two come first, so that a fault shows before the wait for the compiler.
        if "awkward" in arguments.tables:
            measure_section("batch_norm_awkward", "awkward", with_compile=False, with_cudnn=False)
        if "masked" in arguments.tables:
            measure_masks()
        if "resnet" not in arguments.tables:
            return
        if with_compile:
            stack.enter_context(precompiled(run_compiled_once, cases("batch_norm")))
        measure_section("batch_norm", "resnet", with_compile=with_compile, with_cudnn=with_cudnn)


if __name__ == "__main__":
    main()
