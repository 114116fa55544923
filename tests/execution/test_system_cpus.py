from unittest import mock

import pytest

from streamsvm.execution.system_cpus import count_usable_cpus


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 64),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "16"}, 4),
        ({"SLURM_CPUS_ON_NODE": "16"}, 16),
        ({"SLURM_CPUS_PER_TASK": "128"}, 64),
        ({"SLURM_CPUS_PER_TASK": "0", "SLURM_CPUS_ON_NODE": "4(x2)"}, 64),
    ],
)
def test_slurm_allocation_limits_cpu_count(variables, expected):
    with mock.patch.dict("os.environ", variables, clear=True), mock.patch("loky.cpu_count", return_value=64):
        assert count_usable_cpus() == expected
