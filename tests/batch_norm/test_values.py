"""One rank: every layout, dtype, size and option against float64."""

import dataclasses
import random

import pytest
import torch

from tests.batch_norm.cases import ACTIVATIONS, Case, check_alone

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "channels_last", "misaligned contiguous", "misaligned channels_last"]

SHAPES = [
    (5, 1),
    (3, 65),  # too few rows to fold into whole vectors
    (300, 16),
    (4, 2500),
    (6, 7, 5),  # planes smaller than a vector
    (9, 12, 31),  # the largest plane that is traversed as columns
    (3, 5, 33),  # ragged planes, and an array that ends inside a vector
    (1, 1, 70001),
    (8, 40, 7, 7),
    (32, 512, 7, 7),
    (5, 65, 9, 9),
    (2, 300, 16, 16),
    (2, 3, 129, 131),  # planes longer than a block's run
    (40, 6, 14, 14),  # ragged planes that are aligned alike in every row
    (3, 8, 99, 101),
    (4, 64, 56, 56),
    (7, 24, 1, 1),
    (2, 10, 3, 5, 7),
    (2, 8, 4, 8, 8),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(device, shape, dtype):
    for layout in LAYOUTS if len(shape) > 3 else LAYOUTS[::2]:
        check_alone(Case([shape], dtype, layout=layout), device)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_and_residual(device, activation, residual, training):
    options = {"activation": activation, "residual": residual, "training": training}
    for dtype, shape in zip(DTYPES, [(3, 5, 7, 9), (6, 16, 8, 8), (3, 13, 7, 7)], strict=True):
        for layout in LAYOUTS:
            check_alone(Case([shape], dtype, layout=layout, **options), device)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(
    "case",
    [
        Case([(4, 6, 9, 9)], affine=False),
        Case([(4, 6, 9, 9)], affine=False, residual=True, activation="relu"),
        Case([(4, 6, 9, 9)], bias=False),
        Case([(4, 6, 9, 9)], torch.float64),
        Case([(4, 6, 9, 9)], torch.float64, residual=True, activation="silu", training=False),
        Case([(4, 6, 9, 9)], torch.bfloat16, torch.bfloat16),
        Case([(4, 6, 9, 9)], torch.float16, torch.float16, training=False),
        Case([(2, 8, 256, 256)], torch.float16, torch.float16),
        Case([(8, 16, 40, 40)], mean=1e4),
        Case([(8, 16, 39, 39)], mean=1e4),
        Case([(8, 4, 200, 200)], first_value=1e4),
        Case([(4, 65, 9, 9)], grad_layout="contiguous"),
        Case([(4, 16, 8, 8)], grad_layout="channels_last", residual=True, activation="relu"),
        Case([(4, 16, 8, 8)], grad_layout="strided"),
        Case([(4, 16, 8, 8)], torch.bfloat16, grad_layout="misaligned contiguous"),
        Case([(4, 16, 8, 8)], torch.bfloat16, grad_layout="misaligned channels_last"),
    ],
    ids=str,
)
def test_options_and_hard_values(device, case, layout):
    check_alone(dataclasses.replace(case, layout=layout), device)


@pytest.mark.parametrize("shape", [(6, 5), (4, 6, 9), (4, 6, 9, 9), (2, 3, 2, 3, 2, 3)], ids=str)
def test_input_that_is_not_dense(device, shape):
    check_alone(Case([shape], layout="strided"), device)


def random_case(seed):
    chance = random.Random(seed)

    def size(largest):
        return round(largest ** chance.random())

    spatial = chance.randrange(4)
    shape = (3 + size(40), size(300), *(size(1500 ** (1 / spatial)) for _ in range(spatial)))
    return Case(
        [shape],
        chance.choice(DTYPES),
        layout=chance.choice(LAYOUTS[:2] * 2 + LAYOUTS),
        grad_layout=chance.choice([None] * 8 + LAYOUTS),
        affine=chance.random() < 0.8,
        training=chance.random() < 0.8,
        activation=chance.choice([None, *ACTIVATIONS]),
        residual=chance.random() < 0.3,
    )


@pytest.mark.parametrize("case", [random_case(seed) for seed in range(120)], ids=str)
def test_random_cases(device, case):
    check_alone(case, device)
