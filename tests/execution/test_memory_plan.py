import re
import sys
from unittest import mock

import numpy as np
import pytest
from faults.harness import data, estimator, is_same, run_script, write_data

from streamsvm import StreamSVC, StreamSVR
from streamsvm.estimators.parameters import parse_fit_config
from streamsvm.execution import memory_plan
from streamsvm.execution.memory_plan import MIB, Workload, plan_memory
from streamsvm.execution.system_memory import get_available_memory
from streamsvm.training import fitting

THIRTEEN_MILLION = Workload(13_000_000, 18, 1, 10_240, 1024)


def get_reported_min_budget(model, *data):
    with pytest.raises(ValueError, match="too small") as caught:
        model.set_params(memory_budget="10MB").fit(*data)
    return int(re.findall(r'memory_budget="(\d+)MiB"', str(caught.value))[0])


def test_the_stated_minimum_gives_the_same_model_and_less_is_refused():
    min_mib = get_reported_min_budget(estimator(), *data())
    assert is_same(estimator(memory_budget=min_mib * MIB, n_jobs=2).fit(*data()))
    with pytest.raises(ValueError, match="too small"):
        estimator(memory_budget=(min_mib - 1) * MIB).fit(*data())


def test_a_large_source_is_refused_before_any_pass_with_a_minimum_that_covers_missing_values(monkeypatch):
    X = np.random.default_rng(0).normal(size=(300, 400))
    X[0] = np.nan
    monkeypatch.setattr(fitting, "_SHORT_PASS_MAX_VALUES", 0)
    with mock.patch.object(fitting, "profile_data") as profile:
        min_mib = get_reported_min_budget(estimator(), X, X[:, 0] > 0)
    assert profile.call_count == 0
    assert estimator(memory_budget=min_mib * MIB).fit(X, X[:, 0] > 0).n_features_in_ == 400


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_million_equal_rows_stay_within_the_stated_minimum(tmp_path):
    y = np.random.default_rng(0).exponential(size=1_000_000)
    path = write_data(tmp_path / "data.h5", np.ones((len(y), 30), np.float32), y)
    min_mib = get_reported_min_budget(estimator(region_size="auto"), path)
    code = f"""
model = estimator(loss="pinball", quantile=0.9, region_size="auto", memory_budget="{min_mib}MiB").fit("data.h5")
model.save("model.h5")
model.score("data.h5")
model.predict_to("data.h5", "out.h5")
print(model.predict(np.ones((1, 30)))[0], Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    with run_script(tmp_path, code) as child:
        constant, peak_kib = map(float, child.communicate()[0].split())
    assert np.mean(y <= constant) == pytest.approx(0.9, abs=1e-4)
    assert peak_kib <= min_mib * 1024


def test_limits_on_columns_and_classes_are_stated():
    with pytest.raises(ValueError, match=r"100,000 features.* limit is 10,000"):
        estimator().fit(np.zeros((4, 100_000), np.float32), np.arange(4))
    with pytest.raises(ValueError, match="more than 2,000 classes"):
        StreamSVC().fit(np.arange(10_000.0)[:, None], np.arange(10_000) // 2)


@pytest.mark.parametrize("n_jobs", [1, 2, 64])
@pytest.mark.parametrize(
    "workload", [THIRTEEN_MILLION, Workload(10**6, 1003, 1, 2560, 1024), Workload(10**6, 20, 1000, 2560, 1024)]
)
@pytest.mark.parametrize("extra_bytes", [0, 300 * MIB, 30_000 * MIB])
def test_workers_fit_the_budget(workload, n_jobs, extra_bytes):
    plan = plan_memory(workload.min_bytes + extra_bytes, n_jobs, workload, may_stay_in_memory=False)
    count, processes, gram_bytes, _ = plan.plan_workers(workload.region_rows)
    worker_bytes = workload.region_bytes + gram_bytes + processes * memory_plan.WORKER_PROCESS_BYTES
    assert 1 <= count <= n_jobs and memory_plan.COORDINATOR_BYTES + count * worker_bytes <= plan.total
    assert count == n_jobs or extra_bytes < 30_000 * MIB


def test_thirteen_million_rows_get_two_workers_in_512_mib():
    config = parse_fit_config(StreamSVR().get_params(), is_classification=False)
    workload = fitting._estimate_workload(mock.Mock(n_rows=13_000_000), config, 18, 1)
    assert plan_memory(512 * MIB, 2, workload, may_stay_in_memory=True).plan_workers(1536).count == 2


@pytest.mark.parametrize(("row_count", "process_count"), [(600_000, 0), (13_000_000, 2), (130_000_000, 2)])
def test_only_large_fits_get_processes_in_1_gib(row_count, process_count):
    assert plan_memory(1024 * MIB, 2, THIRTEEN_MILLION._replace(n_rows=row_count), True).process_count == process_count


def test_the_default_stays_within_available_memory(monkeypatch):
    monkeypatch.setattr(memory_plan, "get_available_memory", lambda: 800 * MIB)
    assert THIRTEEN_MILLION.min_bytes <= plan_memory(None, 64, THIRTEEN_MILLION, True).total <= 800 * MIB
    with pytest.raises(ValueError, match="800 MiB left"):
        plan_memory(None, 1, Workload(10**6, 1000, 1, 400_000, 200_000), True)


def write_system_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_a_limit_on_an_ancestor_counts_in_cgroup_v2(tmp_path):
    files = {"proc/self/cgroup": "0::/job/step"}
    for group, limit in (("job", 9000), ("job/step", "max")):
        values = {
            "max": limit,
            "high": "max",
            "current": 5000,
            "stat": "anon 1000\nactive_file 1500\ninactive_file 2500",
        }
        files |= {f"sys/fs/cgroup/{group}/memory.{name}": value for name, value in values.items()}
    assert get_available_memory(write_system_files(tmp_path, files)) == 8000


def test_a_container_sees_its_cgroup_v1_limit_at_the_root(tmp_path):
    values = {"limit_in_bytes": 9000, "usage_in_bytes": 5000, "stat": "total_inactive_file 3000"}
    files = {f"sys/fs/cgroup/memory/memory.{name}": value for name, value in values.items()}
    assert (
        get_available_memory(
            write_system_files(tmp_path, files | {"proc/self/cgroup": "4:memory:/docker/abc\n1:cpu:/"})
        )
        == 7000
    )


@pytest.mark.parametrize("job", [{"MEM_PER_NODE": "900"}, {"MEM_PER_CPU": "300", "CPUS_ON_NODE": "3"}])
def test_a_slurm_limit_counts(tmp_path, job):
    environment = mock.patch.dict("os.environ", {f"SLURM_{name}": value for name, value in job.items()}, clear=True)
    with environment, mock.patch("psutil.Process.memory_info", return_value=mock.Mock(rss=200 * MIB)):
        assert get_available_memory(tmp_path) == 700 * MIB
