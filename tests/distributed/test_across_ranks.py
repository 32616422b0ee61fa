"""One to four ranks against float64 batch norm over their joined batch."""

import pytest
import torch

from cases import Case, check, run_rank

BF16 = torch.bfloat16

CASES = [
    Case([(4, 8, 6, 6)]),
    Case([(4, 8, 6, 6)] * 2),
    Case([(4, 8, 6, 6)] * 3, layout="channels_last"),
    Case([(2, 64, 7, 7)] * 4, BF16),
    Case([(2, 64, 7, 7)] * 4, torch.float16, layout="channels_last"),
    Case([(3, 10), (1, 10), (8, 10)]),
    Case([(2, 6, 50), (5, 6, 3)], torch.float64),
    Case([(2, 6, 3, 4, 5), (1, 6, 2, 7, 3)], layout="channels_last"),
    Case([(1, 3, 300, 300), (3, 3, 500, 500)]),
    Case([(1, 3, 300, 300), (3, 3, 500, 500)], BF16, layout="channels_last"),
    Case([(0, 8, 6, 6), (4, 8, 6, 6)], BF16),
    Case([(4, 8, 6, 6), (0, 8, 6, 6), (2, 8, 0, 6), (1, 8, 3, 3)], BF16, layout="channels_last"),
    Case([(1, 5), (6, 5)]),
    Case([(1, 5, 1, 1)] * 4),
    Case([(3, 65, 9, 9), (2, 65, 9, 9)], layout="channels_last", grad_layout="contiguous"),
    Case([(3, 65, 9, 9), (2, 65, 9, 9)], BF16, layout="channels_last", grad_layout="contiguous"),
    Case([(4, 16, 8, 8)] * 3, layout=("contiguous", "channels_last", "misaligned contiguous")),
    Case([(4, 16, 32, 32)] * 4, mean=1e4),
    Case([(4, 16, 32, 32), (1, 16, 9, 9)], mean=1e4, layout="channels_last"),
    Case([(2, 8, 256, 256)] * 2, torch.float16, torch.float16),
    Case([(4, 8, 6, 6), (2, 8, 6, 6)], affine=False),
    Case([(4, 8, 6, 6), (2, 8, 6, 6)], bias=False),
    Case([(4, 8, 6, 6), (2, 8, 6, 6)], training=False),
    Case([(4, 8, 7, 7), (0, 8, 7, 7), (1, 8, 7, 7)], activation="relu", residual=True),
    Case([(4, 8, 7, 7), (3, 8, 7, 7)], BF16, layout="channels_last", activation="silu"),
]


def run_in_groups(rank, cases_by_members, backend=None):
    groups = {members: rank.group(members, backend) for members in cases_by_members}
    for members, case in cases_by_members.items():
        if rank.index in members:
            index = members.index(rank.index)
            return run_rank(case, index, rank.device, groups[members], "collective")
    return None


def run_and_check(ranks, cases_by_members, backend=None):
    results = ranks.run(run_in_groups, cases_by_members, backend)
    for members, case in cases_by_members.items():
        check(case, [results[member] for member in members], ranks.device)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_one_device_holding_all_the_data(ranks, case):
    run_and_check(ranks, {tuple(range(len(case.shapes))): case})


def test_sub_groups_keep_their_statistics_apart(ranks):
    run_and_check(
        ranks,
        {
            (0, 2): Case([(4, 8, 6, 6), (1, 8, 6, 6)], mean=-3.0),
            (1, 3): Case([(2, 8, 5, 5), (3, 8, 5, 5)], mean=7.0),
        },
    )


def test_a_gloo_group_serves_any_device(ranks):
    run_and_check(ranks, {(0, 1, 2): Case([(4, 8, 6, 6), (0, 8, 6, 6), (1, 8, 6, 6)])}, "gloo")
