import re
import sys
from unittest import mock

import numpy as np
import pytest
from faults.harness import (
    is_same,
    make_data,
    make_estimator,
    run_script,
    write_data,
)

from streamsvm import StreamSVC, StreamSVR
from streamsvm.estimators.parameters import parse_fit_config
from streamsvm.execution import memory_plan
from streamsvm.execution.memory_plan import MIB, plan_memory
from streamsvm.execution.system_memory import get_available_memory
from streamsvm.io import Schema
from streamsvm.training import reading


def estimate_workload(row_count, feature_count, output_count=1, **parameters):
    config = parse_fit_config(StreamSVR(**parameters).get_params(), is_classification=False)
    return reading.estimate_workload(Schema(feature_count), row_count, config, output_count)


THIRTEEN_MILLION = estimate_workload(13_000_000, 15)


def get_reported_min_budget(model, *data):
    with pytest.raises(ValueError, match="too small") as caught:
        model.set_params(memory_budget="10MB").fit(*data)
    return int(re.findall(r'memory_budget="(\d+)MiB"', str(caught.value))[0])


def test_the_stated_minimum_gives_the_same_model_and_less_is_refused():
    min_mib = get_reported_min_budget(make_estimator(), *make_data())
    assert is_same(make_estimator(memory_budget=min_mib * MIB, n_jobs=2).fit(*make_data()))
    with pytest.raises(ValueError, match="too small"):
        make_estimator(memory_budget=(min_mib - 1) * MIB).fit(*make_data())


def test_a_large_source_is_refused_before_any_pass_with_a_minimum_that_covers_missing_values():
    X = np.random.default_rng(0).normal(size=(300, 400))
    X[0] = np.nan
    with mock.patch.object(reading, "read_batch") as read_batch:
        min_mib = get_reported_min_budget(make_estimator(), X, X[:, 0] > 0)
    assert read_batch.call_count == 0
    assert make_estimator(memory_budget=min_mib * MIB).fit(X, X[:, 0] > 0).n_features_in_ == 400


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_million_equal_rows_stay_within_the_stated_minimum(tmp_path):
    y = np.random.default_rng(0).exponential(size=1_000_000)
    path = write_data(tmp_path / "data.h5", np.ones((len(y), 30), np.float32), y)
    min_mib = get_reported_min_budget(make_estimator(region_size="auto"), path)
    code = f"""
model = make_estimator(loss="pinball", quantile=0.9, region_size="auto", memory_budget="{min_mib}MiB").fit("data.h5")
model.save("model.h5")
model.score("data.h5")
model.predict_to("data.h5", "out.h5")
print(model.predict(np.ones((1, 30)))[0], Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    with run_script(tmp_path, code) as child:
        constant, peak_kib = map(float, child.communicate()[0].split())
    assert np.mean(y <= constant) == pytest.approx(0.9, abs=0.002)  # three standard errors of the base sample
    assert peak_kib <= min_mib * 1024


def test_limits_on_columns_and_classes_are_stated():
    with pytest.raises(ValueError, match=r"100,000 features.* limit is 10,000"):
        make_estimator().fit(np.zeros((4, 100_000), np.float32), np.arange(4))
    with pytest.raises(ValueError, match="more than 2,000 classes"):
        StreamSVC().fit(np.arange(10_000.0)[:, None], np.arange(10_000) // 2)


@pytest.mark.parametrize("n_jobs", [1, 2, 64])
@pytest.mark.parametrize(
    "workload", [THIRTEEN_MILLION, estimate_workload(10**6, 1000), estimate_workload(10**6, 17, 1000)]
)
@pytest.mark.parametrize("extra_bytes", [0, 300 * MIB, 30_000 * MIB])
def test_workers_fit_the_budget(workload, n_jobs, extra_bytes):
    plan = plan_memory(workload.min_bytes + extra_bytes, n_jobs, workload, may_stay_in_memory=False)
    count, process_count, gram_bytes, _ = plan.plan_workers(workload)
    worker_bytes = workload.region_bytes + gram_bytes + bool(process_count) * memory_plan.WORKER_PROCESS_BYTES
    assert 1 <= count <= n_jobs and memory_plan.COORDINATOR_BYTES + count * worker_bytes <= plan.total
    assert count == n_jobs or extra_bytes < 30_000 * MIB


def test_thirteen_million_rows_get_two_workers_in_512_mib():
    plan = plan_memory(512 * MIB, 2, THIRTEEN_MILLION, may_stay_in_memory=True)
    assert plan.plan_workers(THIRTEEN_MILLION._replace(region_rows=512, solver_bytes=4 * MIB)).thread_count == 2


@pytest.mark.parametrize(("row_count", "process_count"), [(600_000, 0), (13_000_000, 2), (130_000_000, 2)])
def test_only_large_fits_get_processes_in_1_gib(row_count, process_count):
    assert plan_memory(1024 * MIB, 2, estimate_workload(row_count, 15), True).process_count == process_count


def test_the_default_stays_within_available_memory(monkeypatch):
    monkeypatch.setattr(memory_plan, "get_available_memory", lambda: 800 * MIB)
    assert THIRTEEN_MILLION.min_bytes <= plan_memory(None, 64, THIRTEEN_MILLION, True).total <= 800 * MIB
    with pytest.raises(ValueError, match="800 MiB left"):
        plan_memory(None, 1, estimate_workload(10**6, 1000, region_size=200_000, overlap=1), True)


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
