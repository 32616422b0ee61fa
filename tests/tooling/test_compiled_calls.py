"""Compiled code names the stages in `torch.ops`, and reaches them by the fast call path."""

import pytest
import torch

from syncnorm import _native
from syncnorm._common import operators


class Subclass(torch.Tensor):
    pass


@pytest.fixture(autouse=True)
def _fast_call_path():
    if _native.build_fast_call() is None:
        pytest.skip("the fast call path needs Python.h")
    operators.load()


def saved():
    x = torch.randn(5, 3)
    return [x + 1, x, None, None, torch.rand(2, 3), torch.randn(3), None, 1, 0.0, 0]


def test_a_stage_gives_what_torch_s_own_entry_gives():
    stage, arguments = operators.overload("batch_norm_parameter_gradients"), saved()
    results = stage(*arguments, from_output=False)
    assert [each is None for each in results] == [False, False, True, True]
    torch.testing.assert_close(results, stage._op.__wrapped__(*arguments), rtol=0, atol=0)


def test_only_plain_tensors_skip_torch_s_own_entry():
    stage, x = operators.overload("batch_norm_statistics"), torch.randn(5, 3)
    assert "fast_call" in repr(stage._op.func)
    assert type(stage(x.as_subclass(Subclass), 0)) is Subclass


@pytest.mark.parametrize(
    ("more", "keywords"),
    [((None,), {}), ((), {"tag": 0}), ((), {"aftre": None})],
    ids=["keyword only", "given twice", "unknown"],
)
def test_a_call_that_torch_refuses_is_refused(more, keywords):
    stage = operators.overload("batch_norm_joint_statistics")
    with pytest.raises(RuntimeError, match="batch_norm_joint_statistics"):
        stage(torch.randn(5, 3), 0, "no group", 0, *more, **keywords)


def test_an_operator_is_still_found_in_what_was_registered_before():
    assert (
        operators.overload("batch_norm_joint_gradients") in torch.fx.node._side_effectful_functions
    )
