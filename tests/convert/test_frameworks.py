"""Lightning and mmengine, with their own training loops."""

import importlib
import os
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from syncnorm.lightning import SyncNorm

STEPS = 3


def small_model():
    torch.manual_seed(0)
    layers = [nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.LayerNorm(6), syncnorm.RMSNorm(6)]
    return nn.Sequential(*layers, nn.Linear(6, 1))


def batches():
    """[step][rank][sample][feature]"""
    return torch.randn(STEPS, 4, 2, 4, generator=torch.Generator().manual_seed(1))


def fit_with_lightning(rank):
    import lightning.pytorch as lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    class JoinedAlready(LightningEnvironment):
        creates_processes_externally = True
        main_port = 0

        def local_rank(self):
            return rank.index

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = small_model()

        def training_step(self, batch):
            self.classes_in_fit = list(map(type, self.layers))
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    strategy = DDPStrategy(parallel_devices=[rank.device] * 4, cluster_environment=JoinedAlready())
    task, environment = Task(), dict(os.environ)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(
            strategy=strategy, plugins=[SyncNorm()], max_epochs=1, barebones=True
        )
        trainer.fit(task, iter(batches()[:, rank.index]))
    os.environ.clear()
    os.environ.update(environment)
    return task.classes_in_fit, list(map(type, task.layers)), task.layers.cpu().state_dict()


def test_the_lightning_plugin_trains_as_one_process_and_reverts(ranks):
    alone = small_model()
    optimiser = torch.optim.SGD(alone.parameters(), lr=0.1)
    for batch in batches():
        optimiser.zero_grad()
        alone(batch.flatten(0, 1)).square().mean().backward()
        optimiser.step()
    for in_fit, afterwards, state in ranks.run(fit_with_lightning):
        assert issubclass(in_fit[1], syncnorm.SyncBatchNorm)
        assert in_fit[3] is syncnorm.LayerNorm
        assert afterwards == list(map(type, alone))
        assert_close(state, alone.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_both_of_lightnings_packages_take_the_plugin(package):
    lightning = importlib.import_module(package)
    plugin = SyncNorm(kinds="batch")
    # Left to find its cluster, Lightning starts MPI, which listens on every interface.
    cluster = importlib.import_module(f"{package}.plugins.environments").LightningEnvironment()
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", plugins=[plugin, cluster], barebones=True
    )
    assert trainer.strategy._layer_sync is plugin
    with pytest.raises(TypeError, match="'kind'"):
        SyncNorm(kind="batch")


@pytest.mark.parametrize(
    ("theirs", "ours", "name"),
    [("SyncBN", "syncnorm.SyncBatchNorm", "bn1"), ("LN", "syncnorm.LayerNorm", "ln1")],
)
def test_norm_cfg_gives_the_same_names_and_keys(theirs, ours, name):
    from mmcv.cnn import build_norm_layer

    built = [
        build_norm_layer({"type": each, "requires_grad": False}, 4, 1) for each in (ours, theirs)
    ]
    assert [each[0] for each in built] == [name, name]
    assert f"syncnorm.{type(built[0][1]).__name__}" == ours
    assert type(built[0][1]).__module__ == "syncnorm"
    assert_close(built[0][1].state_dict(), built[1][1].state_dict())
    assert not built[0][1].weight.requires_grad


def conv_module(norm_type):
    from mmengine.registry import MODELS

    importlib.import_module("mmcv.cnn")
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 3, "kernel_size": 1}
    return MODELS.build({"type": "ConvModule", **sizes, "norm_cfg": {"type": norm_type}})


def step_with_mmengine(rank):
    from mmengine.model import MMDistributedDataParallel
    from mmengine.optim import build_optim_wrapper

    states = []
    for norm_type, x in ("syncnorm.SyncBatchNorm", batches()[0, rank.index]), ("BN", batches()[0]):
        module = conv_module(norm_type).to(rank.device)
        model = module if norm_type == "BN" else MMDistributedDataParallel(module=module)
        optimiser = {"type": "SGD", "lr": 0.1, "weight_decay": 0.5}
        config = {"optimizer": optimiser, "paramwise_cfg": {"norm_decay_mult": 0.0}}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            loss = model(x.reshape(-1, 4, 1, 1).to(rank.device)).square().mean()
            build_optim_wrapper(model, config).update_params(loss)
        states.append(module.cpu().state_dict())
    return states


def test_an_mmengine_step_on_four_ranks_is_that_of_one(ranks):
    for ours, alone in ranks.run(step_with_mmengine):
        assert "bn.running_mean" in ours
        assert_close(ours, alone, atol=1e-4, rtol=1e-4)
