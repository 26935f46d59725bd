"""The CPU quota, from files laid out as Linux lays them out."""

import math

import pytest

from qnn.runtime.system import cpu_quota
from tests.support.processes import linux_only

V1 = {"cpu.cfs_quota_us": "50000\n", "cpu.cfs_period_us": "100000\n"}


@linux_only
@pytest.mark.parametrize(
    ("membership", "root", "files", "cores"),
    [
        ("0::/", "/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", "/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b", "/", {"a/b/cpu.max": "2 1", "a/cpu.max": "3 1", "c/cpu.max": "1 1"}, 2),
        ("0::/a/b", "/", {"a/b/cpu.max": "max 1", "a/cpu.max": "3 1"}, 3),
        ("0::/../elsewhere", "/", {"cpu.max": "4 1"}, 4),
        ("3:cpu,cpuacct:/docker/x", "/docker/x", V1, 0.5),
        ("3:cpu:/docker/x/a", "/docker/x", {f"a/{name}": V1[name] for name in V1}, 0.5),
        ("3:cpu:/", "/", V1 | {"cpu.cfs_quota_us": "-1\n"}, math.inf),
        ("3:cpu:/", "/", {}, math.inf),
    ],
)
def test_the_quota_is_the_least_on_the_way_up(tmp_path, membership, root, files, cores):
    for name, text in files.items():
        (tmp_path / "a mount" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a mount" / name).write_text(text)
    kind = "cgroup2" if membership.startswith("0") else "cgroup"
    (tmp_path / "cgroup").write_text(f"5:cpuset:/c\n{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"30 21 0:26 {root} {tmp_path}/a\\040mount rw shared:4 - {kind} cgroup rw\n"
    )
    assert cpu_quota(tmp_path) == cores


def test_no_quota_without_cgroups(tmp_path):
    assert cpu_quota(tmp_path) == math.inf
