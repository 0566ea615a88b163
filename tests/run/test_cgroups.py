"""Limits come from the process's own cgroup. The trees here are mocks."""

import math
import os
import subprocess
import sys
import time

import pytest
from support.commands import execute
from support.udfs import through

from dflowc._binding.native import lib
from dflowc._graph import program
from dflowc.compiler.build import cmake

MIB = 1 << 20
PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
TOP = "sys/fs/cgroup"


def v2_mount(top="/", at=f"/{TOP}"):
    return f"30 24 0:26 {top} {at} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def v1_mounts(top="/"):
    return "".join(
        f"31 25 0:27 {top} /{TOP}/{name} rw - cgroup cgroup rw,{name}\n"
        for name in ("cpuset", "cpu,cpuacct", "memory")
    )


def v1_memberships(path):
    return f"5:cpuset:/other\n4:memory:{path}\n3:cpu,cpuacct:{path}\n1:name=systemd:/other\n"


def v2(path, memory="max", cpu="max 100000", at=TOP):
    return {f"{at}{path}/memory.max": memory, f"{at}{path}/cpu.max": cpu}


def v1(path, memory=2**63 - 4096, quota=-1):
    return {
        f"{TOP}/memory{path}/memory.limit_in_bytes": memory,
        f"{TOP}/cpu,cpuacct{path}/cpu.cfs_quota_us": quota,
        f"{TOP}/cpu,cpuacct{path}/cpu.cfs_period_us": 50000,
    }


# Each is /proc/self/cgroup, mountinfo and the files of a process that has 64 MiB and half a CPU.
LIMITED = {
    "a systemd unit": ("0::/a/b\n", v2_mount(), v2("/a") | v2("/a/b", 64 * MIB, "50000 100000")),
    "the tightest ancestor": (
        "0::/a/b/c\n",
        v2_mount(),
        v2("/a", 64 * MIB, "90000 100000") | v2("/a/b", 99 * MIB, "5000 10000") | v2("/a/b/c", 80 * MIB),
    ),
    "memory.high": ("0::/a\n", v2_mount(), v2("/a", "max", "1000 2000") | {f"{TOP}/a/memory.high": 64 * MIB}),
    "a cgroup namespace": ("0::/\n", v2_mount(), v2("", 64 * MIB, "50000 100000")),
    "an odd mount point and name": (
        "0::/a:b c/d\n",
        v2_mount("/a:b\\040c", "/my\\040groups"),
        v2("/d", 64 * MIB, "50000 100000", at="my groups"),
    ),
    "a covered mount": ("0::/a\n", v2_mount(at=f"/{TOP}/unified"), v2("/a", 64 * MIB, "50000 100000")),
    "v1": (v1_memberships("/a/b"), v1_mounts(), v1("") | v1("/a", 64 * MIB) | v1("/a/b", quota=25000)),
    "hybrid": (
        v1_memberships("/a") + "0::/a\n",
        v2_mount(at=f"/{TOP}/unified") + v1_mounts(),
        v1("/a", 64 * MIB, 25000) | {f"{TOP}/unified/a/cgroup.procs": 1},
    ),
    "a container without a namespace": (
        v1_memberships("/docker/abc/job"),
        v1_mounts("/docker/ab") + v1_mounts("/docker/abc"),
        v1("", quota=25000) | v1("/job", 64 * MIB) | v1("/docker", MIB, 1000),
    ),
    "an ancestor outside the container": (
        v1_memberships("/pod/abc"),
        v1_mounts("/pod/abc"),
        v1("", quota=25000) | {f"{TOP}/memory/memory.stat": f"rss 5\nhierarchical_memory_limit {64 * MIB}"},
    ),
    "no listed mount": (v1_memberships("/docker/abc"), "", v1("", 64 * MIB, 25000)),
}
UNLIMITED = {
    "no limit": (v1_memberships("/a") + "0::/a\n", v1_mounts() + v2_mount(), v1("/a") | v2("/a")),
    "a sibling's limit": ("0::/a\n", v2_mount(), v2("/a") | v2("/b", MIB, "1000 100000")),
    "outside its namespace": ("0::/../b\n", v2_mount(), v2("", MIB, "1000 100000")),
    "damaged files": ("junk\n0::/a\n", "junk - cgroup2 \n" + v2_mount(), v2("/a", "", "1000 0")),
    "no cgroups": ("", "", {}),
}


def write_tree(root, memberships, mounts, files):
    for name, text in {"proc/self/cgroup": memberships, "proc/self/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return os.fsencode(root)


@pytest.mark.parametrize("name", LIMITED)
def test_the_tightest_limit_is_found(tmp_path, name):
    root = write_tree(tmp_path, *LIMITED[name])
    cpus = lib.dfrt_usable_cpus(root)
    assert (lib.dfrt_usable_memory(root), cpus.quota, cpus.count) == (64 * MIB, 0.5, 1)


@pytest.mark.parametrize("name", UNLIMITED)
def test_without_a_limit_the_machine_counts(tmp_path, name):
    root = write_tree(tmp_path, *UNLIMITED[name])
    cpus = lib.dfrt_usable_cpus(root)
    assert (lib.dfrt_usable_memory(root), cpus.quota, cpus.is_rationed) == (PHYSICAL, math.inf, False)
    assert cpus.count == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(("quota", "wanted"), [(100000, 1), (110000, 2), (10**9, 10**4)])
def test_a_quota_is_rounded_up_and_never_adds_cores(tmp_path, quota, wanted):
    root = write_tree(tmp_path, "0::/\n", v2_mount(), v2("", cpu=f"{quota} 100000"))
    assert lib.dfrt_usable_cpus(root).count == min(wanted, len(os.sched_getaffinity(0)))


IN_A_CGROUP = """
import os, dflowc as df
from dflowc._models.session import _share_of_cores
from dflowc._run.run import explainer_of
with df.graph(lambda x: df.pyflow(lambda _: os.environ["MKL_NUM_THREADS"], placement="process")(x)).start() as run:
    print(run(0), _share_of_cores(1), explainer_of(run).snapshot().cpu_quota)
    run.alloc(24 << 20, "uint8")
    try:
        run.alloc(40 << 20, "uint8")
    except df.DflowError as error:
        print(error.code)
"""


def test_runs_executors_models_and_explain_keep_to_the_cgroup(tmp_path):
    write_tree(tmp_path, *LIMITED["a systemd unit"])
    # The mounts exist only in the child's own mount namespace.
    script = (
        f'mount --bind "$0/{TOP}" /{TOP} && mount --bind "$0/proc/self/cgroup" /proc/$$/cgroup && '
        'unset OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS NUMEXPR_NUM_THREADS && exec "$@"'
    )
    done = execute("unshare", "-rm", "sh", "-c", script, tmp_path, sys.executable, "-c", IN_A_CGROUP)
    assert done.stdout.split() == ["1", "1", "0.5", "resource.memory"], done.stderr


def test_a_build_runs_as_many_jobs_as_there_are_usable_cpus(empty_cache, monkeypatch):
    commands, run = [], cmake.Tree.run
    monkeypatch.setattr(
        cmake.Tree,
        "run",
        lambda tree, command, *args, **kwargs: (
            commands.append(command) or run(tree, command, *args, **kwargs)
        ),
    )
    monkeypatch.setattr(program, "cpu_count", lambda: 7)
    assert through(abs).run(-1) == 1
    assert "-DDFLOW_JOBS=7" in commands[0] and "-j7" in commands[1]


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_a_node_that_shares_its_core_with_other_processes_is_starved_and_not_waiting(placement):
    core = {min(os.sched_getaffinity(0))}

    def compute(_):
        os.sched_setaffinity(0, core)
        end = time.thread_time() + 0.01
        while time.thread_time() < end:
            pass

    with through(compute, placement=placement).start() as run:
        rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(4)]
        try:
            for rival in rivals:
                os.sched_setaffinity(rival.pid, core)
            list(run.map(range(6)))
        finally:
            for rival in rivals:
                rival.kill()
                rival.wait()
        verdict = run.explain().partition("\n\n")[0]
    assert "it computes, and it is starved of a core" in verdict and "replicas" not in verdict, verdict
