"""One to four ranks against float64 batch norm over their joined batch."""

import pytest

from tests.batch_norm.across_ranks import CASES, run_in_groups
from tests.batch_norm.cases import Case, check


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
