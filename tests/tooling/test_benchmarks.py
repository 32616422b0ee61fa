"""The benchmark scripts, on tiny CPU tensors: do they print what the performance page takes?"""

import contextlib
import importlib.machinery
import math
import os
import sys
import types
from pathlib import Path

import pytest
import torch
import torchvision
import yaml
from torch import nn
from torch.overrides import TorchFunctionMode

import batch_norm_kernels
import graph_timing
import group_norm_kernels
import harness
import passes
import plots
import publish
import resnet50_step
import row_norm_calls
import row_norm_compiled
import row_norm_forms
import row_norm_kernels
import scaling
import step_timing
import syncnorm
from page import tables_in, with_run
from precompile import precompiled
from runs import read_runs
from turns import one_by_one

IMAGES, ROWS = [[2, 4, 3, 3], [2, 8, 2, 2]], [[4, 8], [2, 16], [8, 8]]
SHAPES = {
    **dict.fromkeys(["batch_norm", "batch_norm_awkward", "batch_norm_scaling"], IMAGES),
    **dict.fromkeys(["row_norm", "row_norm_small", "row_norm_scaling"], ROWS),
    "batch_norm_masked": [[2, 4, 6]],
    **dict.fromkeys(["row_norm_gated", "row_norm_gate_first"], ROWS[1:2]),
    "row_norm_modulated": [[2, 3, 8]],
    **{form.section: [[8], [16]] for form in row_norm_compiled.FORMS.values()},
    "group_norm": [[2, 32, 3, 3], [2, 64, 2, 2, 2]],
    "group_norm_forms": [[2, 32, 3, 3]],
    "group_norm_awkward": [[2, 32, 1, 3]],
    "resnet50": [[3, 3, 16, 16]],
}
SMALL_ROW_NORMS = [f"{norm} {tuple(shape)}" for shape in ROWS for norm in ("RMSNorm", "LayerNorm")]


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        def moved(value):
            return "cpu" if isinstance(value, str) and value == "cuda" else value

        if function is torch.Tensor.cuda:
            return arguments[0]
        keywords = {name: moved(value) for name, value in (keywords or {}).items()}
        return function(*map(moved, arguments), **keywords)


def one_microsecond(step, inputs, **options):
    step(*inputs[0])
    return 1.0


@pytest.fixture
def conversions(monkeypatch):
    """Records each model and its options, and converts it in the one way that suits any CPU."""
    calls, convert = [], syncnorm.convert

    def record(model, **options):
        calls.append((model, options))
        return convert(model, exchange="collective")

    monkeypatch.setattr(syncnorm, "convert", record)
    return calls


@pytest.fixture
def printed(alone, conversions, monkeypatch, tmp_path, capsys):
    """Runs a script with stand-ins for the GPU, and reads its output back."""
    monkeypatch.setattr(harness, "SHAPES_FILE", tmp_path / "shapes.yaml")
    harness.SHAPES_FILE.write_text(yaml.safe_dump(SHAPES))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or a script sets it for good
    monkeypatch.setattr(graph_timing, "ROTATED_BYTES", 1)
    monkeypatch.setattr(passes, "microseconds", one_microsecond)
    monkeypatch.setattr(step_timing, "STEPS_IN_ROUND", 1)
    monkeypatch.setattr(step_timing.gc, "collect", lambda: 0)  # slow, beside the whole suite
    for optional_peer in "liger_kernel", "quack", "cudnn":
        monkeypatch.setitem(sys.modules, optional_peer, None)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch, "autocast", lambda *arguments: contextlib.nullcontext())
    for name in "synchronize", "empty_cache", "reset_peak_memory_stats":
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    for name in "memory_allocated", "max_memory_allocated":
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some GPU")
    monkeypatch.setattr(batch_norm_kernels.TorchSyncBatchNorm, "forward", nn.BatchNorm2d.forward)

    @contextlib.contextmanager
    def pretended_run(*packages):
        with contextlib.ExitStack() as stack:
            with monkeypatch.context() as patch:
                patch.setattr(torch.cuda, "is_available", lambda: True)
                stack.enter_context(harness.gpu_run(*packages))
            yield

    stand_ins = {
        "gpu_run": pretended_run,
        "nccl_group_of_one": pretended_run,
        "microseconds": one_microsecond,
        "precompiled": lambda run_once, cases: contextlib.nullcontext(run_once(cases[0])),
        "take_turns": lambda jobs, timeout: one_by_one(jobs),
        "autotune_under": lambda lock: None,
        "ROUNDS": 1,
    }

    def run(script, *flags, keep=()):
        for name in stand_ins.keys() & vars(script).keys() - set(keep):
            monkeypatch.setattr(script, name, stand_ins[name])
        monkeypatch.setattr(sys, "argv", [script.__file__, *flags])
        with CudaIsCpu():
            script.main()
        (output,) = read_runs(capsys.readouterr().out)
        assert f"on Some GPU, torch {torch.__version__}" in output.caption
        return output

    return run


@pytest.fixture
def published(printed):
    """The same, but it gives the page's tables after publishing."""

    def run(*arguments, **keywords):
        return tables_in(with_run(publish.PAGE.read_text(), printed(*arguments, **keywords)))

    return run


@pytest.mark.parametrize("flags", [(), ("--no-compile",)])
def test_batch_norm_kernels(published, conversions, flags):
    tables = published(batch_norm_kernels, *flags)
    labels, series = plots.multiples(tables["batch_norm_kernels/resnet"])
    assert len(labels) == 4
    assert list(series)[:2] == ["syncnorm collective", "syncnorm peer"]
    assert (batch_norm_kernels.COMPILED in series) == (not flags)
    assert [options["exchange"] for _, options in conversions[:2]] == ["collective", "peer"]


@pytest.fixture
def with_cudnn(published, monkeypatch):
    """torch's norms stand in for cuDNN's."""
    F = nn.functional

    def batch_norm(x, weight, bias, mean, var):
        assert x.is_contiguous(memory_format=torch.channels_last)
        return F.batch_norm(x, mean, var, weight, bias, training=True)

    peer = types.SimpleNamespace(
        BatchNorm=types.SimpleNamespace(apply=batch_norm),
        LayerNorm=types.SimpleNamespace(apply=lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
        RMSNorm=types.SimpleNamespace(apply=lambda x, w: F.rms_norm(x, w.shape, w)),
        only_building=contextlib.nullcontext,
    )
    library = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("cudnn", None))
    monkeypatch.setitem(sys.modules, "cudnn", library)
    monkeypatch.setitem(sys.modules, "cudnn_peer", peer)


def test_cudnn_has_the_channels_last_rows_of_the_table_and_the_plot(published, with_cudnn):
    tables = published(batch_norm_kernels)
    table = tables["batch_norm_kernels/resnet"]
    assert [row[-1] for row in table] == ["cuDNN", *["", "1.0 (1.00)"] * 2, "", "", "**1.000**"]
    assert [math.isnan(each) for each in plots.multiples(table)[1]["cuDNN"]] == [True, False] * 2
    assert ">cuDNN<" in plots.draw("batch-norm.svg", tables)


def test_cudnn_joins_the_row_norms(published, with_cudnn):
    tables = published(row_norm_kernels, "--no-compile", "--tables", "RMSNorm", "LayerNorm")
    for region in plots.PLOTS["row-norms.svg"].values():
        assert list(plots.multiples(tables[region])[1]) == ["syncnorm", "torch", "cuDNN"]


@pytest.mark.gpu
@pytest.mark.parametrize("norm", ["BatchNorm", "LayerNorm", "RMSNorm"])
def test_cudnn_computes_what_torch_does(norm, monkeypatch):
    pytest.importorskip("cudnn")
    import cudnn_peer

    monkeypatch.setattr(cudnn_peer, "PLANS", 2)
    is_batch = norm == "BatchNorm"
    layout = torch.channels_last if is_batch else torch.contiguous_format
    x, grad = graph_timing.random_pair((8, 64, 28, 28) if is_batch else (2048, 1024), layout)
    layer = getattr(nn, "BatchNorm2d" if is_batch else norm)(x.size(1), cudnn_peer.EPS).cuda()
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    dtype = torch.float32 if is_batch else x.dtype
    parameters = [each.detach().to(dtype).requires_grad_() for each in layer.parameters()]
    running = [each.clone() for each in layer.buffers() if each.dim()]

    output = getattr(cudnn_peer, norm).apply(x, *parameters, *running)
    got = [output, *torch.autograd.grad(output, [x, *parameters], grad), *running]
    output = layer(x.float())
    expected = [output, *torch.autograd.grad(output, [x, *layer.parameters()], grad.float())]
    expected += [each for each in layer.buffers() if each.dim()]
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.float() - theirs).abs().max() < 1e-2 * theirs.abs().max()


def test_a_tie_with_the_compiled_layer_is_no_win(capsys):
    batch_norm_kernels.print_summary(
        {
            "syncnorm collective": [1.0, 2.0, 3.0],
            "syncnorm peer": [1.0, 1.5, 3.0],
            batch_norm_kernels.COMPILED: [2.0, 2.0, 2.0],
        }
    )
    assert "| **1 of 3** | **2 of 3** |  |" in capsys.readouterr().out


def test_resnet50_step(published, conversions, monkeypatch):
    def one_block():
        block = torchvision.models.resnet.Bottleneck(4, 1)
        return nn.Sequential(nn.Conv2d(3, 4, 16, 8), block, nn.Flatten(), nn.Linear(4, 1000))

    monkeypatch.setattr(torchvision.models, "resnet50", one_block)
    tables = published(resnet50_step)
    assert [row[0] for row in tables["resnet50_step/leaky_relu"][1:]] == ["(3, 3, 16, 16)"]
    for model, options in conversions:
        assert {type(each) for each in model.modules()} & {nn.ReLU, nn.LeakyReLU} == {nn.LeakyReLU}
        assert options["memory_efficient"]
    assert len(conversions) == 2


def test_row_norm_kernels(published):
    tables = published(row_norm_kernels, "--tables", "RMSNorm", "LayerNorm", "decoding", "fused")
    for region in plots.PLOTS["row-norms.svg"].values():
        labels, series = plots.multiples(tables[region])
        assert (len(labels), list(series)) == (3, ["syncnorm", "torch", "torch.compile"])
    assert [row[0] for row in tables["row_norm_kernels/decoding"][1:]] == SMALL_ROW_NORMS


@pytest.mark.parametrize("peers", [[], ["torch.compile"]])
def test_the_gated_forms_have_floors_for_their_arrays(printed, with_cudnn, peers):
    output = printed(row_norm_kernels, "--tables", "gated", "--peers", *peers)
    ((header, *rows),) = output.tables.values()
    assert header == ["form", "shape", "floor, µs", "syncnorm", "torch", *peers]
    assert [row[2] for row in rows] == ["1.0 / 1.0", "2.0 / 2.0", *["1.5 / 1.6"] * 3]
    assert all(map(all, rows))


def test_a_peer_that_fails_leaves_its_cells_empty(printed, with_cudnn):
    sys.modules["cudnn_peer"].RMSNorm.apply = None
    (table,) = printed(row_norm_kernels, "--tables", "RMSNorm", "--peers", "cuDNN").tables.values()
    assert [row[-1] for row in table] == ["cuDNN", "", "", "", ""]


@pytest.mark.parametrize("name", row_norm_forms.GATED)
def test_both_sides_of_a_gated_row_compute_the_same(name):
    form = row_norm_forms.GATED[name]
    operands = [*torch.randn(2, 2, 3, 16), *torch.randn(form.vectors, 16)]
    operands += torch.randn(form.modulations, 2, 1, 16)
    torch.testing.assert_close(form.ours(*operands), form.torchs(*operands))


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(row_norm_compiled, "ELEMENTS", 1)
    monkeypatch.setattr(row_norm_compiled, "GATED_STREAM", 16)


def test_row_norm_compiled(printed, tiny_blocks, monkeypatch):
    monkeypatch.setattr(torch, "autocast", torch.amp.autocast)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**20)
    header, *rows = printed(row_norm_compiled, "--widths", "8").tables["row_norm_compiled"]
    assert header == ["form", "width", *row_norm_compiled.RULES]
    assert [row[0] for row in rows] == list(row_norm_compiled.FORMS)
    assert rows[0] == ["rms", "8", "1 / 1", "1 / 1 (1.000 / 1.00)"]


@pytest.mark.parametrize("flags", [(), ("--no-compile",)])
def test_group_norm_kernels(published, flags):
    tables = published(group_norm_kernels, *flags)
    table = tables["group_norm_kernels/silu"]
    labels, series = plots.multiples(table)
    assert (len(labels), list(series)) == (
        4,
        ["syncnorm", "torch", *["torch.compile"] * (not flags)],
    )
    assert flags or table[-1][::3] == ["ahead of torch.compile", "**0 / 0 of 4**"]
    assert len(tables["group_norm_kernels/forms"]) == 1 + 2 * len(group_norm_kernels.FORMS)


@pytest.mark.parametrize("name", group_norm_kernels.FORMS)
def test_both_sides_of_a_group_norm_row_compute_the_same(name):
    form, x = group_norm_kernels.FORMS[name], torch.randn(2, 64, 3, 3)
    parameters = [*torch.randn(2, 64), *torch.randn(form.modulations, 2, 64)]
    torch.testing.assert_close(form.ours(x, *parameters), form.torchs(x, *parameters))


def test_row_norm_calls(published):
    tables = published(row_norm_calls, keep=["microseconds"])
    assert [row[0] for row in tables["row_norm_calls/time"][1:]] == SMALL_ROW_NORMS


def test_scaling(published):
    assert published(scaling)["scaling"][-1] == ["RMSNorm", "(8, 8)", "1.0", "1.00", "1.00", ""]


def test_precompiling_keeps_the_code_but_not_the_tuning_and_survives_a_failure(capsys):
    touch = 'touch "$TORCHINDUCTOR_CACHE_DIR"/{}'.format
    cases = [touch("kernel.py"), touch("kernel.best_config"), None]
    with precompiled(os.system, cases):
        cache = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        assert [path.name for path in cache.iterdir()] == ["kernel.py"]
    assert not cache.exists()
    assert "None is left to be compiled later" in capsys.readouterr().err
