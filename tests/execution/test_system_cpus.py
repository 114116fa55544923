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
def test_slurm_allocation_limits_cpu_count(variables, expected, tmp_path):
    with mock.patch.dict("os.environ", variables, clear=True), mock.patch("loky.cpu_count", return_value=64):
        assert count_usable_cpus(tmp_path) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/step/cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "200000 100000"}, 2),
        ("0::/job", {"other/cpu.max": "100000 100000"}, 64),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "50000", "cpu/job/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_quota_of_the_own_cgroup_limits_cpu_count(membership, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    with mock.patch.dict("os.environ", clear=True), mock.patch("loky.cpu_count", return_value=64):
        assert count_usable_cpus(tmp_path) == expected
