"""Machines that differ from this one, made of the files in which Linux describes itself."""

import os
import pickle
import shutil

import pytest
import torch

import lazyckpt
from lazyckpt._base import system
from tests.reference import assert_same

CACHED = (system.memory, system.swap, system.cores, system.is_network_filesystem)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(system, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(system, "_CGROUPS", tmp_path / "cgroup")
    for function in CACHED:
        function.cache_clear()
    yield describe
    for function in CACHED:
        function.cache_clear()


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/system.slice/job_7/step_0",
            "cgroup/system.slice/job_7/step_0/memory.max": "max",
            "cgroup/system.slice/job_7/memory.max": "100000000",
            "cgroup/system.slice/job_7/memory.swap.max": "0",
            "proc/meminfo": "SwapTotal: 9000000 kB",
        },
        {
            "proc/self/cgroup": "4:memory:/slurm/job_7\n1:cpu,cpuacct:/",
            "cgroup/memory/slurm/job_7/memory.limit_in_bytes": "100000000",
            "cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
        },
        {"proc/self/cgroup": "4:memory:/docker/abc", "cgroup/memory/memory.limit_in_bytes": "100000000"},
    ],
    ids=["version 2", "version 1", "a container that sees only its own group"],
)
def test_a_load_over_the_memory_limit_is_refused(machine, saved, files):
    machine(files)
    checkpoint = lazyckpt.open(saved({"w": torch.zeros(1).expand(50_000_000)}))
    with pytest.raises(lazyckpt.LimitError, match="needs 200.* MB of memory, and this process can have 100.* MB"):
        checkpoint.load()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 40),
        ({"proc/self/cgroup": "0::/pod/box", "cgroup/pod/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "cgroup/cpu.max": "max 100000"}, 40),
        (
            {
                "proc/self/cgroup": "1:cpu,cpuacct:/box",
                "cgroup/cpu,cpuacct/box/cpu.cfs_quota_us": "50000",
                "cgroup/cpu,cpuacct/box/cpu.cfs_period_us": "100000",
                "cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            1,
        ),
    ],
)
def test_cores_follow_the_affinity_and_the_quota(machine, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(40)), raising=False)
    machine(files)
    assert system.cores() == expected


@pytest.mark.parametrize("filesystem", ["fuse.gcsfuse", "ext4"])
def test_another_inode_is_another_file_except_on_fuse(machine, saved, filesystem):
    path = saved(weight := torch.randn(5))
    device = path.stat().st_dev
    machine({"proc/self/mountinfo": f"36 35 {os.major(device)}:{os.minor(device)} / /mnt rw - {filesystem} bucket rw"})
    sent = pickle.dumps(lazyckpt.open(path)[""])
    os.replace(shutil.copy2(path, path.with_suffix(".copy")), path)
    if filesystem == "ext4":
        with pytest.raises(lazyckpt.SourceChangedError):
            pickle.loads(sent).numpy()
        return
    assert_same(pickle.loads(sent).numpy(), weight)
    os.utime(path, (0, 0))
    with pytest.raises(lazyckpt.SourceChangedError):
        pickle.loads(sent).numpy()
