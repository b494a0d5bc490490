import socket

import pytest

from common.hardware.gpus.cores import usable_cores
from common.hardware.gpus.grants import parse_visible, read_grant


@pytest.mark.parametrize(
    ("value", "entries"),
    [
        ("", ()),
        ("1,0", ("1", "0")),
        (" 0, 02", ("0", "2")),
        ("0,2,-1,1", ("0", "2")),
        ("0,0", ()),
        ("0 1", ("0",)),
        ("NoDevFiles", ()),
        ("GPU-8932f937,MIG-abc", ("GPU-8932f937", "MIG-abc")),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(value, entries):
    assert parse_visible(value) == entries


def test_torque_names_this_hosts_gpus_in_a_file(tmp_path):
    here = socket.gethostname()
    (tmp_path / "gpus").write_text(f"{here}-gpu3\nelsewhere-gpu0\n{here}-gpu1\n")
    grant = read_grant({"PBS_JOBID": "7", "PBS_GPUFILE": str(tmp_path / "gpus")})
    assert grant.assigned == ("3", "1")


@pytest.fixture
def host_of_64(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64)), raising=False)


@pytest.mark.parametrize(
    ("environ", "cores"), [({}, 64), ({"NSLOTS": "4"}, 4), ({"SLURM_CPUS_PER_TASK": "6"}, 6)]
)
def test_cores_come_from_affinity_and_the_scheduler(host_of_64, tmp_path, environ, cores):
    assert usable_cores(environ, tmp_path) == cores


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_respect_a_cgroup_quota(host_of_64, tmp_path, membership, files, cores):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **paths}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores({}, tmp_path) == cores
