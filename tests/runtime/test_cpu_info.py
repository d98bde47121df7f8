import os

import numba
import psutil
import pytest
from click.testing import CliRunner

from playground.backends.cpu.kernels.thread_pool import ThreadPool
from playground.cli import main
from playground.runtime import cpu_info

CGROUP_V1 = "4:memory:/docker/a\n3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/\n"


def build_cgroup_v1_files(group, quota):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "100000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "20000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "125000 50000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b:c\n", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "max 100000"}, 3),
        ("0::/a/b\n", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "200000 100000"}, 2),
        (CGROUP_V1, build_cgroup_v1_files("cpu", 200000), 2),
        (
            CGROUP_V1,
            build_cgroup_v1_files("cpu", -1) | build_cgroup_v1_files("cpu/docker/a", 400000),
            4,
        ),
        (CGROUP_V1, build_cgroup_v1_files("cpu", -1), None),
        (None, {}, None),
    ],
)
def test_cpu_quota_is_read_from_cgroup_v1_and_v2(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_info.get_cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(("cores", "quota", "threads"), [(64, 1, 1), (64, None, 8), (2, 4, 2)])
def test_thread_count_is_bounded_by_cores_and_quota(monkeypatch, cores, quota, threads):
    monkeypatch.delenv("PLAYGROUND_THREADS", raising=False)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", cores)
    monkeypatch.setattr(cpu_info, "get_cpu_quota", lambda: quota)
    pool = ThreadPool()
    pool.close()
    assert pool.size == threads


def test_cli_sets_omp_num_threads_from_quota(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cpu_info, "get_cpu_quota", lambda: 1)
    CliRunner().invoke(main, ["--version"])
    assert os.environ["OMP_NUM_THREADS"] == "1"


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/outer/inner", "outer/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")],
)
def test_memory_limit_is_the_lower_of_cgroup_and_machine(tmp_path, membership, limit_file):
    (path := tmp_path / "proc/self/cgroup").parent.mkdir(parents=True)
    path.write_text(membership)
    (path := tmp_path / "sys/fs/cgroup" / limit_file).parent.mkdir(parents=True)
    total = psutil.virtual_memory().total
    for text, expected in [("5000\n", 5000), ("max\n", total), (str(2**63), total)]:
        path.write_text(text)
        assert cpu_info.get_memory_limit(tmp_path) == expected
