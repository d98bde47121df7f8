"""The CPU quota, the memory limit, and the CPU features that Numba does not detect."""

import ctypes
import platform
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

lazy import psutil


def get_cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the CPU quota of this process's Linux cgroup in cores, or None if it has none.

    The quota is rounded down, since spin-waiting threads that exceed it throttle the whole process.
    """
    quotas = map(_read_cgroup_quota, _list_cgroups(root, "cpu"))
    return min((max(1, int(quota)) for quota in quotas if quota), default=None)


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the bytes of physical memory, or the limit of this process's cgroup if it is lower."""
    limits: list[int] = [psutil.virtual_memory().total]
    for group in _list_cgroups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # cgroup v2 and v1 file names.
            with suppress(OSError, ValueError):  # An unlimited cgroup has the value "max".
                limits.append(int((group / name).read_text("ascii")))
    return min(limits)


def _list_cgroups(root: Path, controller: str) -> list[Path]:
    groups = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text("utf-8", "surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            # A parent's limit also applies, and a container may see its own cgroup as the root.
            group = PurePosixPath(name.lstrip("/"))
            groups += [mount / path for path in (group, *group.parents)]
    return groups


def _read_cgroup_quota(group: Path) -> float | None:
    """Return the quota of `group` in cores, or None if it is "max" (cgroup v2) or -1 (v1)."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((group / file).read_text("ascii") for file in files).split()
            return int(quota) / int(period) if quota.isdecimal() else None
    return None


def has_arm_dot_product() -> bool:
    if platform.machine().lower() not in ("aarch64", "arm64"):
        return False
    if sys.platform == "linux":
        at_hwcap, hwcap_asimddp = 16, 1 << 20
        return bool(ctypes.CDLL(None).getauxval(at_hwcap) & hwcap_asimddp)
    if sys.platform == "win32":
        pf_arm_v82_dp_instructions_available = 43
        is_present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        return bool(is_present(pf_arm_v82_dp_instructions_available))
    return sys.platform == "darwin"  # Every Apple Silicon CPU has the dot product extension.
