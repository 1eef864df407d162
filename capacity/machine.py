"""How much memory this process uses, and may use. In a container that is its limit, and not what the host has."""

import os
from contextlib import suppress
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _limit_files() -> list[Path]:
    """Those of this process's control group and of all above it, in either version of control groups."""
    files = []
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                root, name = (CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
                own = Path(group.lstrip("/"))
                files += [root / each / name for each in (own, *own.parents)]
    return files


def memory_limit_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # without a limit it says "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _page_counts(process: int | str) -> list[int]:
    """Zeros for a process that has ended, and on a system without /proc."""
    with suppress(OSError):
        return list(map(int, Path(f"/proc/{process}/statm").read_text().split()))
    return [0] * 7


def resident_bytes(process: int | str = "self") -> int:
    """Mapped files are left out, since the system can take their pages back."""
    _, resident, shared, *_ = _page_counts(process)
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def reserved_bytes() -> int:
    """What RLIMIT_DATA counts."""
    return _page_counts("self")[5] * os.sysconf("SC_PAGE_SIZE")
