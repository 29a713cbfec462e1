"""The cores that a process may use."""

import numba
import pytest

from fastapprox.kernels.runtime import cores

V1 = "4:memory:/job\n3:cpu,cpuacct:/job\n"
PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/\n", {"cpu.max": "max 100000\n"}, []),
        ("0::/a/b\n", {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "5000 100000\n"}, [8, 1]),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", **PERIOD}, [3]),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", **PERIOD}, []),
    ],
)
def test_quotas_of_control_groups(tmp_path, groups, files, expected):
    assert list(cores.quotas(tmp_path)) == []
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cores.quotas(tmp_path)) == expected


@pytest.mark.parametrize(
    ("openmp", "quotas", "expected"),
    [("1", [], 1), ("3,2", [4], 3), ("", [4, 6], 4), ("0", [], 8), ("many", [], 8), ("64", [], 8)],
)
def test_the_least_limit_counts(monkeypatch, openmp, quotas, expected):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 8)
    monkeypatch.setattr(cores, "quotas", lambda: quotas)
    monkeypatch.setattr(cores, "_OPENMP", openmp)
    assert cores.allowed_cores.__wrapped__() == expected
