"""How much of the processor this process may use. In a container that is often less than the cores that it sees."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """The threads that can be kept busy."""
    return math.ceil(core_share())


def core_share(root: Path = Path("/")) -> float:
    """The cores that this process may run on, or its control groups' quota if that is less."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = []
    with contextlib.suppress(OSError, ValueError):
        quotas = [quota for group in _control_groups(root) if (quota := _quota(group)) > 0]
    return min([visible, *quotas])


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's groups that can limit processor time, and of all above them."""
    memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for mount in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        places, _, system = mount.partition(" - ")
        (_, _, _, shown, point, *_), (kind, *_, options) = places.split(), system.split()
        for _, controllers, group in memberships:
            is_ours = "cpu" in controllers.split(",") and "cpu" in options.split(",") and kind == "cgroup"
            if is_ours or (kind == "cgroup2" and not controllers):
                path = PurePosixPath(group)
                inner = path.relative_to(shown) if path.is_relative_to(shown) else PurePosixPath()
                yield from (root / point.lstrip("/") / each for each in (inner, *inner.parents))


def _quota(group: Path) -> float:
    """A control group's CPU quota, in cores. It is not above 0 if there is none."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # "max" is no number
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            return quota / period
    return 0.0
