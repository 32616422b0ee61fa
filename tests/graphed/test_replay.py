"""Calls that replay give what eager calls give."""

import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm._graphed.branches import mask_branches
from tests.graphed.pairs import (
    Net,
    assert_alike,
    assert_step_alike,
    batch,
    net_pair,
    pair,
    train,
)

pytestmark = pytest.mark.filterwarnings("error:syncnorm.graphed", "error:.*AccumulateGrad")


@pytest.mark.parametrize("set_to_none", [True, False])
def test_training_with_accumulation_follows_eager(device, replays, set_to_none):
    def run(model):
        optimiser, kept = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
        for index in range(6):
            kept.append(train(model, batch(device)))
            if index % 2:
                kept.append([each.grad for each in model.parameters()])
                optimiser.step()
                optimiser.zero_grad(set_to_none)
        return kept

    assert_alike(net_pair(device), run)
    assert replays == [0, 1] * 6


def test_a_fused_channels_last_cnn(device, replays):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=None), nn.ReLU(), nn.Conv2d(8, 2, 1)]
    model = syncnorm.convert(nn.Sequential(*layers), fuse=True)
    model.to(device, memory_format=torch.channels_last)
    report = syncnorm.report(model)
    x = torch.randn(2, 3, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        models = pair(model, x)
        assert_step_alike(models, x + 1)
    assert replays == [0, 1]
    assert all(each.grad.stride() == each.stride() for each in model.parameters())
    assert model(x).is_contiguous(memory_format=torch.channels_last)
    assert syncnorm.report(model) == report


def test_gradients_of_inputs_are_kept_and_strides_may_differ(device, replays):
    def run(model):
        inputs = [batch(device), torch.randn(5, 6, device=device).t()]
        return [torch.autograd.grad(model(x.requires_grad_()).square().sum(), x) for x in inputs]

    assert_alike(pair(Net().to(device), batch(device).requires_grad_()), run)
    assert replays == [0, 1] * 2


def test_the_caller_may_change_inputs_and_results_in_place(device, replays):
    sample = batch(device)
    before = sample.clone()
    models = pair(Net().to(device), sample)
    assert_alike(models, lambda model: model(batch(device)).relu_().sum().backward())
    assert replays == [0, 1]
    assert torch.equal(sample, before)


def test_dropout_draws_anew_in_each_replay(device, replays):
    model, _ = net_pair(device, lambda net, x: nn.functional.dropout(net.plain(x) + 9))
    x = batch(device)
    torch.manual_seed(1)
    first, second = train(model, x), train(model, x)
    torch.manual_seed(1)
    assert not torch.equal(first == 0, second == 0)
    assert torch.equal(train(model, x), first)
    assert replays == [0, 1] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_a_scaler_see_each_new_weight(device, replays, dtype):
    model = Net().to(device)
    with torch.autocast(device, dtype):
        model(batch(device))  # fills the cache of cast weights
        models = pair(model, batch(device))

    def run(model):
        optimiser = torch.optim.SGD(model.parameters(), 0.05)
        scaler, outputs = torch.amp.GradScaler(device, init_scale=16), []
        for factor in (1, torch.inf, 1, 1):
            optimiser.zero_grad()
            with torch.autocast(device, dtype):
                outputs.append(model(batch(device)))
            scaler.scale(outputs[-1].float().square().mean() * factor).backward()
            scaler.step(optimiser)
            scaler.update()
        return outputs, scaler.get_scale()

    assert_alike(models, run)
    assert replays == [0, 1] * 4


def nested(net, inputs, *, scale, shift=None):
    output = net.plain(inputs["x"][0]) * scale + shift
    return {"logits": output, "more": [output.argmax(1), (output.detach(), None, 3)]}


def test_arguments_and_results_may_be_nested(device, replays):
    shift = torch.ones(3, device=device)
    models = pair(Net(nested).to(device), {"x": [batch(device)]}, scale=2.0, shift=shift)

    def run(model):
        result = model({"x": [batch(device)]}, shift=shift * 3, scale=2.0)
        assert not result["more"][1][0].requires_grad
        result["logits"].square().sum().backward()
        return result

    assert_alike(models, run)
    assert replays == [0, 1]


def test_a_hugging_face_model_returns_its_own_output_class(device, replays):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model = syncnorm.convert(transformers.ResNetForImageClassification(config)).to(device)
    x = torch.randn(2, 3, 16, 16, device=device)
    model.config.problem_type = "single_label_classification"
    labels = torch.tensor([0, 1], device=device)

    def run(model):
        output = model(pixel_values=x + 1, labels=1 - labels)
        output.loss.backward()
        assert type(output).__name__ == "ImageClassifierOutputWithNoAttention"
        return output.loss, output.logits

    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        assert_alike(pair(model, pixel_values=x, labels=labels), run)
    assert replays == [0, 1]


def two_heads(net, x):
    hidden = net.hidden(x)
    return net.last(hidden), net.other(hidden)


def test_what_the_loss_does_not_use_gets_no_gradient(device, replays):
    models = net_pair(device, two_heads, other=nn.Linear(4, 2), unused=nn.Linear(1, 1))
    for head in (0, 1):
        assert_alike(models, lambda m, head=head: m(batch(device))[head].square().sum().backward())
        assert (models[0].last.weight.grad is None) == (head == 1)
        for model in models:
            model.zero_grad()
    assert replays == [0, 1] * 2


def test_a_frozen_model_replays_its_forward(device, replays):
    models = pair(Net().to(device).requires_grad_(False), batch(device))
    for _ in range(2):
        assert_alike(models, lambda model: model(batch(device)))
    assert replays == [0, 0]


def test_shared_listed_and_mixed_parameters(device, replays):
    model = Net(lambda net, x: net.plain(x) * net.listed[0] + net.wide.float()).to(device)
    model.listed = [model.last.bias]
    model.wide = nn.Parameter(torch.ones(3, dtype=torch.float64, device=device))
    assert_step_alike(pair(model, batch(device)), batch(device))
    assert replays == [0, 1]


def test_gradients_in_blocks_are_small_aligned_apart_and_not_copied_again(device, replays):
    def body(net, x):
        return net.plain(x) + sum(each.sin().mean().float() for each in net.vectors)

    lengths = [5, 8, 6000, 3, 6000, 6000, 8, 20000]
    vectors = [
        torch.randn(n, dtype=dtype) for n in lengths for dtype in (torch.float, torch.double)
    ]
    models = net_pair(device, body, vectors=nn.ParameterList(vectors))
    given = {}
    for each in models[0].vectors:
        each.register_hook(lambda grad, each=each: given.update({each: grad.data_ptr()}))
    assert_step_alike(models, batch(device))
    grads = [each.grad for each in models[0].vectors]
    assert [grad.data_ptr() for grad in grads] == [given[each] for each in models[0].vectors]
    assert all(grad.data_ptr() % 16 == 0 for grad in grads)
    assert all(grad.untyped_storage().nbytes() <= max(grad.nbytes, 2**16) for grad in grads)

    first, second = models[0].norm.weight.grad, models[0].norm.bias.grad
    assert first.untyped_storage() is second.untyped_storage()
    factor = torch.ones_like(first, requires_grad=True)
    product = (factor * first).sum()
    second.detach_().zero_()  # autograd must not take this for a change of the first
    assert_close(torch.autograd.grad(product, factor)[0], models[1].norm.weight.grad)
    assert replays == [0, 1]


def test_a_recurrent_layer(device, replays):
    model = Net(lambda net, x: net.rnn(net.hidden(x))[0], rnn=nn.GRU(4, 3)).to(device)
    models = pair(model, batch(device))
    models[1].rnn.flatten_parameters()
    assert_step_alike(models, batch(device))
    assert replays == [0, 1]


def test_a_parameters_hook_runs_once_in_each_step(device, replays):
    model, seen = Net().to(device), []
    model.last.bias.register_hook(lambda grad: seen.append(grad) or 2 * grad)
    syncnorm.graphed(model, batch(device))
    model(batch(device)).sum().backward()
    assert_close(seen, [torch.full((3,), 6.0, device=device)])
    assert_close(model.last.bias.grad, 2 * seen[0])
    assert replays == [0, 1]


def test_a_checkpoint_inside_tracks_the_batch_once(device, replays):
    def body(net, x):
        return checkpoint(net.plain, x, use_reentrant=False, preserve_rng_state=False)

    models = net_pair(device, body)
    assert_step_alike(models, batch(device))
    assert models[0].norm.num_batches_tracked == 1
    assert replays == [0, 1]


@pytest.mark.parametrize("how", ["in place", "wrapped"])
def test_a_compiled_model_is_captured(device, replays, how):
    model = Net().to(device)
    twin = copy.deepcopy(model)
    if how == "in place":
        model.compile(backend="aot_eager")
    called = model if how == "in place" else torch.compile(model, backend="aot_eager")
    syncnorm.graphed(called, batch(device))
    x = batch(device)
    assert_alike((model, twin), lambda each: train(called if each is model else each, x))
    assert replays == [0, 1]
    torch.compiler.reset()


def test_loading_weights_and_assigning_equal_values_keep_the_graph(device, replays):
    models, other = net_pair(device), Net().to(device)
    for model in models:
        model.load_state_dict(other.state_dict())
        model.eval().train().to(device)
        model.norm.momentum = float("0.1")
    assert_step_alike(models, batch(device))
    assert replays == [0, 1]


def test_a_dropped_result_frees_the_graph_for_the_next_call(device, replays):
    models = net_pair(device)
    assert_alike(models, lambda model: model(batch(device)).detach())
    assert_step_alike(models, batch(device))
    assert replays == [0, 0, 1]


def test_graphing_again_replaces_the_graphs_of_the_model_and_its_parts(device, replays):
    model = Net().to(device)
    twin = copy.deepcopy(model)
    syncnorm.graphed(model.first, batch(device))
    syncnorm.graphed(model, batch(device))
    syncnorm.graphed(model, batch(device, 4))
    assert_step_alike((model, twin), batch(device, 4))
    assert replays == [0, 1]


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"_graphed" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_an_eager_model_of_its_own(device, replays, duplicate):
    model, twin = net_pair(device)
    assert_step_alike((duplicate(model), twin), batch(device))
    assert replays == []
    assert model.norm.num_batches_tracked == 0
    train(model, batch(device))
    assert replays == [0, 1]


def test_memory_efficient_layers_warn_once_and_replay(device, replays):
    model = Net(norm=syncnorm.SyncBatchNorm(4, memory_efficient=True)).to(device)
    model.norm.weight.data[0] = 0
    with pytest.warns(UserWarning, match="zero or tiny"):
        syncnorm.graphed(model, batch(device))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(model, batch(device))
        train(model.forward, batch(device))
    assert replays == [0, 1]


def with_infinite_derivatives(net, x):
    hidden = net.hidden(x)
    output = net.last(hidden)
    spread = (hidden - hidden.detach()).sqrt().sum()
    return output, spread, (output * 0).sqrt() + spread, (net.last.bias * 0).sqrt(), hidden.sin()


def test_a_result_that_the_loss_does_not_use_adds_no_nan(device, replays):
    def step(model, used):
        model.zero_grad()
        results = model(batch(device))
        sum(results[index].square().sum() for index in used).backward()

    models = net_pair(device, with_infinite_derivatives)
    for used in ([0], [4], [0, 4], [0]):
        assert_alike(models, lambda model, used=used: step(model, used))
    step(models[0], [0, 1])
    assert models[0].first.weight.grad.isnan().all()  # as it is eagerly, if that result is used
    assert replays == [0, 1] * 5


def test_nor_to_a_sparse_gradient(device):
    """Without a graph, since the CPU's stand-in takes only dense tensors."""
    table, rows = nn.Embedding(3, 2, sparse=True, device=device), torch.arange(2, device=device)
    results = [table(rows), (table(rows) * 0).sqrt()]
    mask_branches(results)[0].select({0})
    torch.autograd.backward(results, [torch.ones_like(results[0]), torch.zeros_like(results[1])])
    assert table.weight.grad.to_dense().tolist() == [[1, 1], [1, 1], [0, 0]]


def test_dropout_and_drop_path_draw_what_they_would_eagerly(device, replays):
    def body(net, x):
        hidden = nn.functional.dropout(net.hidden(x))
        if x.is_cuda:  # by its tags, indexing might wait for the GPU
            hidden = hidden[torch.arange(6, device=x.device)]
        return net.last(hidden) * x.new_empty(6, 1).bernoulli_(0.8)

    assert_alike(net_pair(device, body), lambda m: [train(m, batch(device)) for _ in range(3)])
    assert replays == [0, 1] * 3


def test_a_cache_that_validation_fills_and_training_replaces_keeps_the_graph(device, replays):
    def body(net, x):
        if not net.training:
            net.cache["output"] = net.plain(x)
        return net.plain(x) * len(net.cache or "1") * net.sizes[0][0]

    models = net_pair(device, body, cache={}, sizes=[(2, 3)])
    for model in models:
        model.eval()(batch(device))
        model.train().cache, model.sizes = {}, [(2, int("3"))]
    assert_step_alike(models, batch(device))
    assert replays == [0, 1]
    for model in models:
        model.cache.update(one=1, two=2)
    with pytest.warns(UserWarning, match=r"model\.cache\['one'\] has changed"):
        assert_step_alike(models, batch(device))


def test_a_kept_loss_does_not_keep_the_graphs(device, replays):
    model, _ = net_pair(device)
    loss = model(batch(device)).sum()
    step = weakref.ref(loss.grad_fn.next_functions[0][0].step)
    loss.backward()
    del model
    gc.collect()
    assert step() is None
