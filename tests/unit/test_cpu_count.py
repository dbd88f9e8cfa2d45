"""Each case runs in a subprocess, since `get_cpu_count` is cached."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.process_cpu_count() < 2, reason="needs Linux and two CPUs"
)

PRINT_CPU_COUNT = [sys.executable, "-c", "import warmfm.processes as p; print(p.get_cpu_count())"]
# A private mount namespace hides the real files, so no real cgroup is created or changed.
MOUNT_MOCKS = (
    "mount -t tmpfs none /sys/fs/cgroup && mount -t tmpfs none /proc && "
    "mkdir /proc/self && cd /sys/fs/cgroup"
)
UNSHARE = ["unshare", "--mount", "sh", "-ec"]


def test_cpu_count_follows_affinity():
    cpu = str(min(os.sched_getaffinity(0)))
    assert int(subprocess.check_output(["taskset", "-c", cpu, *PRINT_CPU_COUNT])) == 1


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/system.slice/a.service", {"system.slice/a.service/cpu.max": "100000 100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        (
            "4:cpu,cpuacct:/docker/a",
            {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
    ],
    ids=["v2", "v2-fraction", "v2-systemd", "v1", "v1-docker"],
)
def test_cpu_count_follows_cgroup_quota(membership, files, expected):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, MOUNT_MOCKS]).returncode:
        pytest.skip("needs permission to create a mount namespace")
    steps = [MOUNT_MOCKS, f"echo {membership} > /proc/self/cgroup"]
    steps += [f"mkdir -p $(dirname {path}); echo {text} > {path}" for path, text in files.items()]
    script = " && ".join([*steps, 'exec "$@"'])
    assert int(subprocess.check_output([*UNSHARE, script, "sh", *PRINT_CPU_COUNT])) == expected
