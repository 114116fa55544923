from unittest import mock

import pytest

from streamsvm.execution.system_memory import get_available_memory


@pytest.mark.parametrize(
    "variables",
    [
        {"MEM_PER_CPU": "100", "CPUS_PER_TASK": "3", "CPUS_ON_NODE": "12"},
        {"MEM_PER_CPU": "100", "NTASKS_PER_NODE": "4", "CPUS_ON_NODE": "12"},
        {"MEM_PER_NODE": "600", "STEP_TASKS_PER_NODE": "2(x30),1"},
        {"MEM_PER_NODE": "1200", "NTASKS": "4", "TASKS_PER_NODE": "4"},
        {"MEM_PER_NODE": "300", "TASKS_PER_NODE": "16"},
    ],
)
def test_slurm_task_gets_its_fraction_of_the_node(variables, tmp_path):
    environment = mock.patch.dict("os.environ", {f"SLURM_{name}": text for name, text in variables.items()}, clear=True)
    with environment, mock.patch("psutil.Process.memory_info", return_value=mock.Mock(rss=100 << 20)):
        assert get_available_memory(tmp_path) == 200 << 20
