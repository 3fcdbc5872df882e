"""The manual's commands under a real Slurm, whose two nodes are network namespaces."""

import os
import re
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ADDRESSES = {"head": "10.77.0.1", "node1": "10.77.0.2", "node2": "10.77.0.3"}
NODES = ["node1", "node2"]

# It uses no cgroup, sends no mail and keeps no accounts.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def make_network(folder):
    hosts = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + hosts)
    run("mount", "--bind", folder / "hosts", "/etc/hosts")
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    run("hostname", "head")
    commands = ["link add switch up type bridge", f"address add {ADDRESSES['head']}/24 dev switch"]
    for node in NODES:
        commands += [
            f"netns add {node}",
            f"link add {node} up master switch type veth peer name eth0 netns {node}",
            f"-n {node} address add {ADDRESSES[node]}/24 dev eth0",
            f"-n {node} link set eth0 up",
            f"-n {node} link set lo up",
        ]
    for command in commands:
        run("ip", *command.split())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, start_daemon, until):
    folder = tmp_path_factory.mktemp("slurm")
    make_network(folder)
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    programs = [ROOT / "build/bin", Path(sys.executable).parent, "/usr/sbin", os.environ["PATH"]]
    os.environ["PATH"] = ":".join(map(str, programs))

    munge = Path("/run/munge")
    munge.mkdir()
    run("mungekey", "--keyfile", munge / "key")
    start_daemon("munged", "--foreground", "--key-file", munge / "key", "--seed-file", munge / "s")
    until((munge / "munge.socket.2").exists)
    start_daemon("slurmctld", "-D")
    for node in NODES:
        (folder / node).mkdir()
        as_node = ["nsenter", f"--net=/run/netns/{node}", "unshare", "--uts"]
        start_daemon(*as_node, "sh", "-c", 'hostname "$0" && exec slurmd -D', node)
    until(lambda: run("sinfo", "--noheader", "--format=%D %t").split() == ["2", "idle"])


def test_collectives_run_and_a_pool_heals_after_each_task_is_killed(cluster, tmp_path, until):
    log = tmp_path / "job.log"
    log.touch()
    example = ROOT / "examples/slurm"
    programs = [ROOT / "build/bin/collectives", example / "squares.py"]
    job = run("sbatch", "--parsable", f"--output={log}", example / "job.sbatch", *programs).strip()

    def pids_once_both_serve(without=None):
        lines = re.findall(r"served by: node1-(\d+) node2-(\d+)\n", log.read_text())
        return lines and without not in lines[-1] and lines[-1]

    try:
        pids = until(pids_once_both_serve)
        for rank in range(4):
            assert f"rank {rank}: all_reduce gives tensor([14.])" in log.read_text()

        for index in range(len(NODES)):
            victim, survivor = pids[index], pids[1 - index]
            os.kill(int(victim), signal.SIGKILL)
            pids = until(lambda victim=victim: pids_once_both_serve(without=victim))
            assert pids[1 - index] == survivor

        run("scancel", "--batch", "--signal=USR1", job)
        until(lambda: not run("squeue", "--noheader"))
        assert "JobState=COMPLETED" in run("scontrol", "show", "job", job)
        assert re.search(r"all [1-9]\d* answers were right", log.read_text())
    finally:
        print(log.read_text())


def test_one_launcher_on_each_node_restarts_a_rank(cluster, tmp_path, monkeypatch):
    (line,) = re.findall(r"^srun .*manyworld run.*", (ROOT / "docs/clusters.md").read_text(), re.M)
    program = tmp_path / "program"
    program.write_text(
        "#!/bin/sh\n"
        'if [ "$RANK" = 5 ] && mkdir failed; then exit 1; fi\n'
        f"exec {ROOT}/build/bin/collectives\n"
    )
    program.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MANYWORLD_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("MASTER_ADDR", NODES[0])
    monkeypatch.setenv("MASTER_PORT", "20000")

    output = run("timeout", "120", "sh", "-c", line)
    assert (tmp_path / "failed").exists()
    for rank in range(8):
        assert f"rank {rank}: all_reduce gives" in output
