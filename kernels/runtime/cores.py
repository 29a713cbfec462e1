"""How many cores this process may use."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numba

# Read once, as OpenMP does: a local Dask cluster later sets it here for its workers to inherit.
_OPENMP = os.environ.get("OMP_NUM_THREADS", "")


def quotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quotas, in cores, of this process's Linux control groups and those above them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 has a tree for each set of controllers, and version 2 has one tree.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


@functools.cache
def allowed_cores() -> int:
    """The least of the affinity, ``NUMBA_NUM_THREADS``, ``OMP_NUM_THREADS`` and any CPU quota."""
    openmp = _OPENMP.partition(",")[0].strip()
    stated = [int(openmp)] if openmp.isdecimal() and int(openmp) else []
    return min([numba.config.NUMBA_NUM_THREADS, *stated, *quotas()])
