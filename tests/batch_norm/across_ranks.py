"""Batch norm cases of one to four ranks, and running them on the workers."""

import torch

from tests.batch_norm.cases import Case, run_rank

BF16 = torch.bfloat16
SCALED = {"residual": True, "sample_scale": BF16}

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
    Case([(4, 8, 7, 7), (3, 8, 7, 7)], activation="hardswish", residual=True),
    Case([(5, 8, 7, 7), (3, 8, 7, 7)], BF16, layout="channels_last", **SCALED),
    Case([(4, 8, 7, 7), (0, 8, 7, 7), (2, 8, 0, 7), (3, 8, 5, 5)], activation="relu", **SCALED),
    Case([(4, 8, 50), (3, 8, 21), (2, 8, 9), (0, 8, 5)], valid=(0.5, 0, None, 1), seed=1),
    Case([(9, 10), (1, 10)], BF16, valid=(0.5, 1), activation="relu", residual=True),
]


def run_in_groups(rank, cases_by_members, backend=None):
    groups = {members: rank.group(members, backend) for members in cases_by_members}
    for members, case in cases_by_members.items():
        if rank.index in members:
            index = members.index(rank.index)
            return run_rank(case, index, rank.device, groups[members], "collective")
    return None
