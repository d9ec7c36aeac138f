"""The default number of threads, under affinity masks and under cgroups whose files the tests write."""

import os

import pytest

import quadrants as qd
from quadrants._devices import cores

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw,nsdelegate"


def v1(group, quota, period=100_000):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": f"{period}\n"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Sets up a host of 64 cores. A mount is the cgroup at its root, its folder, and its file system."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)

    def set_up(memberships, mounts, files):
        lines = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw"]
        for root, folder, system in mounts:
            escaped = str(tmp_path / folder).replace(" ", r"\040")
            lines.append(f"30 22 0:26 {root} {escaped} rw,nosuid shared:4 - {system}")
        for name, text in {"cgroup": memberships, "mountinfo": "\n".join(lines) + "\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return set_up


CASES = {
    "v2 in a namespace": ("0::/\n", [("/", "g", V2)], {"g/cpu.max": "400000 100000\n"}, 4),
    "v2 without a quota": ("0::/\n", [("/", "g", V2)], {"g/cpu.max": "max 100000\n"}, 64),
    "a fraction rounds up": ("0::/\n", [("/", "g", V2)], {"g/cpu.max": "125000 50000\n"}, 3),
    "less than a core": ("0::/\n", [("/", "g", V2)], {"g/cpu.max": "1000 100000\n"}, 1),
    "more than the mask": ("0::/\n", [("/", "g", V2)], {"g/cpu.max": "9900000 100000\n"}, 64),
    "a parent's quota": (
        "0::/a/b/c\n",
        [("/", "g", V2)],
        {"g/a/cpu.max": "600000 100000", "g/a/b/cpu.max": "max 100000", "g/a/b/c/cpu.max": "800000 100000"},
        6,
    ),
    "a sibling's quota": ("0::/a\n", [("/", "g", V2)], {"g/b/cpu.max": "100000 100000"}, 64),
    "outside the namespace": ("0::/../b\n", [("/", "g", V2)], {"g/cpu.max": "100000 100000"}, 64),
    "a space and a colon": ("0::/a:b\n", [("/", "my g", V2)], {"my g/a:b/cpu.max": "200000 100000"}, 2),
    "v1": ("5:cpuset:/x\n4:cpu,cpuacct:/a\n", [("/", "g", V1)], v1("g/a", 500_000) | v1("g", -1), 5),
    "v1 without a quota": ("4:cpu,cpuacct:/\n", [("/", "g", V1)], v1("g", -1), 64),
    "v1 mounted at the group": ("4:cpu,cpuacct:/docker/f00\n", [("/docker/f00", "g", V1)], v1("g", 700_000), 7),
    "another group's mount": ("4:cpu,cpuacct:/a\n", [("/b", "g", V1)], v1("g", 100_000), 64),
    "another controller": ("4:cpu:/\n3:cpuset:/\n", [("/", "g", "cgroup cgroup rw,cpuset")], v1("g", 100_000), 64),
    "both versions": ("4:cpu,cpuacct:/\n0::/\n", [("/", "u", V2), ("/", "g", V1)], v1("g", 300_000), 3),
    "an empty quota": ("0::/\n", [("/", "g", V2)], {"g/cpu.max": ""}, 64),
    "a period of zero": ("4:cpu,cpuacct:/\n", [("/", "g", V1)], v1("g", 100_000, 0), 64),
    "a malformed membership": ("nonsense\n", [("/", "g", V2)], {}, 64),
}


@pytest.mark.skipif(os.name == "nt", reason="Windows has no cgroups, and allows no colon in a name.")
@pytest.mark.parametrize(("memberships", "mounts", "files", "expected"), CASES.values(), ids=CASES)
def test_a_quota_limits_the_cores(host, memberships, mounts, files, expected):
    host(memberships, mounts, files)
    assert cores.usable_cores() == expected


def test_a_system_without_cgroups_has_the_cores_of_its_mask(host):
    assert cores.usable_cores() == 64


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="The system has no affinity masks.")
def test_the_real_affinity_mask_counts():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(allowed)])
        assert cores.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(("option", "expected"), [(0, 5), (9, 9)])
def test_the_pool_follows_the_quota_unless_it_is_given_a_number(host, option, expected):
    host(*CASES["v1"][:3])
    qd.init(arch=qd.cpu, cpu_max_num_threads=option)
    threads = qd._session.active.device.pool.state.thread_limit
    qd.reset()
    assert threads == expected
