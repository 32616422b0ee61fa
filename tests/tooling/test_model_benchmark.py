"""The whole-model benchmark and the host's profile, on tiny models."""

import contextlib
import dataclasses
import fcntl
import functools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml
from torch import nn
from torch.autograd import DeviceType

import architectures
import harness
import host_profile
import model_cases
import model_steps
import step_timing
import syncnorm
import variants
from architectures import Architecture
from runs import PublishError, read_runs
from syncnorm._common import torch_compat
from tests.tooling import benchmark_jobs
from turns import Outcome, take_turns

CPU = torch.device("cpu")
SHIPPED = model_cases.read_cases(harness.CONFIGS / "benchmark_models.yaml")
BLOCK = {
    "library": "torchvision",
    "name": "resnet18",
    "part": "layer1.0",
    "inputs": [[2, 64, 4, 4]],
}


def small_net(name):
    if name == "broken":
        raise ValueError("no such model")
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*layers)


SMALL = {"library": "torchvision", "name": "small", "inputs": [[2, 3, 8, 8]]}


def in_this_process(jobs, timeout):
    for name, job in jobs.items():
        yield Outcome(name, list(job(lambda: None))[-1], None)


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(script, config, *flags):
        (tmp_path / "models.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        options = ["--config", str(tmp_path / "models.yaml"), *flags]
        monkeypatch.setattr(sys, "argv", [script.__file__, *options])
        script.main()

    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    return run


@pytest.fixture
def here(alone, monkeypatch):
    """The jobs run in this process, on a model of three layers."""
    monkeypatch.setitem(architectures.BUILDERS, "torchvision", small_net)
    monkeypatch.setattr(model_steps, "take_turns", in_this_process)
    monkeypatch.setattr(model_cases, "join_group_of_one", lambda device: None)
    monkeypatch.setattr(host_profile, "group_of_one", contextlib.nullcontext)
    monkeypatch.setattr(step_timing.gc, "collect", lambda: 0)  # slow, beside the whole suite


def test_all_get_ready_before_any_starts_and_a_failure_loses_no_other(tmp_path):
    log = tmp_path / "log"
    faults = {"a": None, "b": "raises early", "c": "crashes", "d": None}
    jobs = {
        name: functools.partial(benchmark_jobs.scripted, log=log, name=name, fault=fault)
        for name, fault in faults.items()
    }
    assert list(take_turns(jobs, timeout=300)) == [
        ("a", "whole", None),
        ("b", None, "ValueError('no such model')"),
        ("c", "part", "its process ended with status 3"),
        ("d", "whole", None),
    ]
    lines = log.read_text().splitlines()
    assert sorted(lines[:3]) == ["a is ready", "c is ready", "d is ready"]
    assert lines[3:] == ["a starts", "a ends", "c starts", "d starts", "d ends"]


def test_a_job_that_hangs_is_given_up():
    outcomes = take_turns({"a": benchmark_jobs.hanging}, timeout=0.1)
    assert list(outcomes) == [("a", None, "it ran out of time")]


def test_inductor_autotunes_under_the_lock(tmp_path, monkeypatch):
    def is_locked(function):
        with (tmp_path / "lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    benchmarker = torch_compat.inductor_benchmarker()
    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda call, **options: is_locked(call))
    model_cases.autotune_under(tmp_path / "lock")
    assert [benchmarker.benchmark(print, device="cuda") for _ in range(2)] == [True, True]
    assert not is_locked(print)


def test_busy_time_counts_overlaps_once_and_only_the_gpus_work():
    def event(start, end, device_type=DeviceType.CUDA, is_user_annotation=False):
        return SimpleNamespace(
            time_range=SimpleNamespace(start=start, end=end),
            device_type=device_type,
            is_user_annotation=is_user_annotation,
        )

    kernels = [event(20, 21), event(0, 10), event(2, 3), event(8, 12)]
    others = [event(0, 100, DeviceType.CPU), event(0, 21, is_user_annotation=True)]
    assert step_timing.busy_microseconds(kernels + others, DeviceType.CUDA) == 13
    with pytest.raises(RuntimeError, match="recorded nothing"):
        step_timing.busy_microseconds(others, DeviceType.CUDA)


def test_a_peak_leaves_out_the_other_models(monkeypatch):
    held = []
    monkeypatch.setattr(step_timing.gc, "collect", lambda: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: sum(held) * 2**20)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: (sum(held) + 100) * 2**20)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    memory = step_timing.SharedMemory()
    for name, mebibytes in ("a", 3), ("b", 20):
        memory.add(name, functools.partial(held.append, mebibytes))
    step = SimpleNamespace(run=lambda steps: None)
    assert [memory.peak_mebibytes(name, step) for name in "ab"] == [103, 120]


def test_no_norm_keeps_the_activation_that_a_norm_holds():
    from timm.layers import BatchNormAct2d
    from torchvision.ops import FrozenBatchNorm2d
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    norms = nn.GroupNorm(1, 4), nn.LayerNorm(4), nn.RMSNorm(4), LlamaRMSNorm(4)
    model = nn.Sequential(*norms, FrozenBatchNorm2d(4, eps=1.0), BatchNormAct2d(4, inplace=False))
    variants.set_norms(model, "no_norm")
    x = torch.randn(2, 4, 4, 4)
    assert torch.equal(model(x), x.relu())


def test_torch_sync_calls_the_synchronised_function_for_timms_norms_too(alone, monkeypatch):
    from timm.layers import BatchNormAct2d

    monkeypatch.setattr(torch_compat.torch_sync_batch_norm(), "apply", lambda x, *others: x + 1)
    model = nn.Sequential(nn.BatchNorm2d(4), BatchNormAct2d(4))
    variants.set_norms(model, "torch_sync")
    x = torch.randn(2, 4, 4, 4) - 2
    assert torch.equal(model(x), (x + 1 + 1).relu())


@pytest.mark.parametrize("library", ["torchvision", "timm", "transformers", "diffusers"])
def test_the_shipped_models_take_their_inputs(library):
    pytest.importorskip(library)
    for case in (each for each in SHIPPED if each.architecture.library == library):
        architecture, device = case.architecture, torch.device("meta")
        if library == "transformers":  # these read their inputs' values
            sizes = {"hidden_size": 96, "intermediate_size": 8, "num_hidden_layers": 1}
            options = {**architecture.options, **sizes, "head_dim": 4, "vocab_size": 1000}
            architecture = dataclasses.replace(architecture, options=options, inputs=[[2, 8]])
            device = CPU
        inputs = variants.new_inputs(architecture, device)
        model = variants.new_model(architecture, variants.VARIANTS["no_norm"], inputs)
        assert variants.mean_square(model(*inputs)).requires_grad
        assert any("forward" in vars(layer) for layer in model.modules())


def test_the_graphed_variants_are_captured_under_autocast_and_before_ddp(here, monkeypatch):
    calls = []

    def capture(name, model, *inputs, **options):
        autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()
        calls.append((name, isinstance(model[1], syncnorm.SyncBatchNorm), *autocast))
        return model

    monkeypatch.setattr(syncnorm, "graphed", functools.partial(capture, "ours"))
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", functools.partial(capture, "torch's"))
    case = model_cases.Case("net", "table", Architecture(**SMALL), [], data_parallel=True)
    contest = model_cases.Contest(case, CPU)
    assert [contest.enter(name) for name in ("collective_graphed", "torch_graphed")] == [None] * 2
    assert calls == [("ours", True, True, True), ("torch's", False, True, False)]
    for step in contest.steps.values():
        assert isinstance(step.model, nn.parallel.DistributedDataParallel)
        assert (step.model.module[1].weight != 1).any()


def test_a_variant_that_lacked_memory_is_tried_again_in_its_turn(here, monkeypatch):
    is_alone = []

    def new_model(architecture, variant, inputs):
        if not is_alone:
            raise RuntimeError("CUDA out of memory" if variant.norms == "torch" else "a fault")
        return variants.new_model(architecture, variant, inputs)

    monkeypatch.setattr(model_cases, "new_model", new_model)
    case = model_cases.Case("net", "table", Architecture(**SMALL), ["torch", "local"])
    job = model_cases.measure(lambda: is_alone.append(1), case=case, device="cpu", rounds=1, lock=0)
    assert list(list(job)[-1]) == ["torch"]


def test_the_ratios(capsys):
    def row(wall, busy):
        return {
            "collective": {"wall": wall, "busy": busy},
            "torch": {"wall": 2.0},
            "no_norm": {"wall": 1.0, "busy": 1.0},
        }

    model_steps.print_ratios("t", {"a": row(1.0, 2.0), "b": row(4.0, 8.0) | {"peer": {"wall": 1}}})
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "| wall: collective / torch | 0.500 | 2.000 | **1.000** |",
        "| wall: peer / torch |  | 0.500 |  |",
        "| busy: collective / no_norm | 2.000 | 8.000 | **4.000** |",
    ]


@pytest.mark.parametrize("table", ["group_norms", "other_norms"])
def test_a_table_has_the_ratios_of_wall_time_busy_time_and_memory(table, capsys):
    case = next(each for each in SHIPPED if each.table == table)
    row = {name: dict.fromkeys(model_steps.FORMATS, 1.0) for name in case.variants}
    model_steps.print_ratios(case.table, {case.name: row})
    printed = capsys.readouterr().out
    assert "| busy: autocast / no_norm " in printed
    for figure in model_steps.FORMATS:
        assert f"| {figure}: autocast / torch " in printed
        assert f"| {figure}: autocast_compiled / torch_compiled " in printed


CONFIG = {
    "first": {"variants": ["no_norm", "torch", "collective_compiled"], "models": {"a": SMALL}},
    "second": {"variants": ["torch", "local"], "models": {"b": SMALL, "c": SMALL}},
    "extra": {
        "by_default": False,
        "variants": ["torch"],
        "models": {"d": SMALL | {"name": "broken"}, "e": SMALL},
    },
}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--no-compile", {"first": "no_norm torch: a", "second": "torch local: b c"}),
        ("--models second e", {"second": "torch local: b c", "extra": "torch: e"}),
        ("--models a --variants unfused collective", {"first": "unfused collective: a"}),
    ],
)
def test_models_and_variants_are_selected(run, here, capsys, flags, expected):
    run(model_steps, CONFIG, "--device", "cpu", "--rounds", "1", *flags.split())
    (printed,) = read_runs(capsys.readouterr().out)
    assert expected == {
        name.partition("/")[2]: f"{' '.join(header[1:])}: {' '.join(row[0] for row in rows)}"
        for name, (header, *rows) in printed.tables.items()
        if header[0] == "model"
    }


def test_a_failed_model_is_named_and_keeps_the_run_from_being_published(run, here, capsys):
    with pytest.raises(SystemExit, match=r"These failed: d torch\.$"):
        run(model_steps, CONFIG, "--device", "cpu", "--models", "extra")
    output = capsys.readouterr().out
    assert "| d | failed |\n| e | " in output
    with pytest.raises(PublishError, match="did not finish"):
        read_runs(output)


def test_an_unknown_model_is_named(run):
    with pytest.raises(SystemExit, match=r"Unknown models: z\. There are: first, a, second"):
        run(model_steps, CONFIG, "--models", "a", "z")


def test_a_whole_run(run, device, tmp_path):
    names = ["no_norm", "torch", "collective"]
    names += ["torch_sync", "peer", "torch_sync_graphed", "collective_graphed"] * (device == "cuda")
    config = {"table": {"variants": names, "models": {"block": BLOCK}}}
    run(model_steps, config, "--device", device, "--rounds", "1", "--json", str(tmp_path / "out"))
    row = json.loads((tmp_path / "out").read_text())
    assert list(row) == ["case", *names]
    for name in names:
        has_peak = device == "cuda" and "graphed" not in name
        assert row[name].keys() == {"wall", "busy", *["peak"] * has_peak}
        assert min(row[name].values()) > 0


def test_the_hosts_profile_counts_each_operators_calls(run, here, capsys):
    run(host_profile, CONFIG, "a", "torch", "collective", "--device", "cpu", "--rows", "200")
    (printed,) = read_runs(capsys.readouterr().out)
    theirs, ours = (
        {row[0]: row[1] for row in printed.tables[f"host_profile/{variant}_operators"]}
        for variant in ("torch", "collective")
    )
    assert theirs["aten::native_batch_norm"] == ours["syncnorm::sync_batch_norm"] == "1"
    assert "aten::native_batch_norm" not in ours
