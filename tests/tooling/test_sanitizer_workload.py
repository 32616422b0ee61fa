"""The sanitizers need a GPU, but their workload can be kept working without one."""

from tests.tooling.sanitizer_workload import run_all


def test_every_case_has_finite_results(device):
    outcomes = list(run_all(device))
    assert outcomes
    assert [str(case) for case, finite in outcomes if not finite] == []
