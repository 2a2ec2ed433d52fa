"""A real one-node Slurm in namespaces of its own: it opens no port on the machine and leaves nothing."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launching import ROOT

PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
PROGRAMS = ["slurmctld", "slurmd", "sbatch", "srun", "munged", "mungekey", "ip", "unshare", "nsenter"]
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]

# A requeued job waits for cred_expire seconds. The two GPUs are device files that nothing opens.
CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
TmpFS={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:2
PartitionName=test Nodes=ALL Default=YES State=UP
"""
OTHER_FILES = {
    "gres.conf": "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n",
    "cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # spares the detection; no cgroup is used
}

# The first process of the namespace. Everything in there ends with it, once its input is closed.
BOOT = """
set -e
hostname localhost
mount -t tmpfs shm /dev/shm  # job ids repeat from cluster to cluster, and MPICH names its memory after them
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo wants to see an address besides 127.0.0.1
mkdir state spool
mungekey --create --keyfile=munge.key
munged --force --socket="$PWD/munge.socket" --key-file="$PWD/munge.key" --pid-file="$PWD/munged.pid" \
    --log-file="$PWD/munged.log" --seed-file="$PWD/munged.seed"
slurmctld
slurmd
echo up
read -r
"""


def unavailable():
    """Why Slurm cannot be started here, or None."""
    if missing := [name for name in PROGRAMS if shutil.which(name, path=PATH) is None]:
        return f"no {', '.join(missing)}: install slurmctld slurmd slurm-client munge libpmix-dev iproute2"
    if os.geteuid() != 0:
        return "starting Slurm in a network namespace needs root"
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        return "this machine does not allow the namespaces that Slurm is started in"
    return None


class Cluster:
    def __init__(self, folder, pid, environment):
        self.folder, self._pid, self._environment = folder, pid, environment

    def run(self, *command, cwd=None):
        enter = ["nsenter", f"--target={self._pid}", "--net", "--uts"]
        done = subprocess.run(
            [*enter, *map(str, command)],
            cwd=cwd,
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def submit(self, *arguments, cwd):
        return self.run("sbatch", "--parsable", *arguments, cwd=cwd)

    def job(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait_for(self, condition, what, *, logs=None, timeout=240):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"gave up waiting for {what}\n{output(logs) if logs else self.logs()}")
            time.sleep(0.2)

    def ended(self, job, folder):
        """Wait until the job has left the queue, and return Slurm's record of it."""
        queue = ("squeue", "--noheader", "--array", "--format=%i")
        self.wait_for(lambda: job not in self.run(*queue).split(), f"the end of job {job}", logs=folder)
        return self.job(job)

    def logs(self):
        return "\n".join(path.read_text() for path in self.folder.glob("*.log"))


def output(folder):
    """What the jobs submitted from `folder` have printed."""
    return "\n".join(path.read_text() for path in sorted(folder.glob("slurm-*.out")))


@contextlib.contextmanager
def running():
    # Not pytest's folder, whose path can be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        folder = Path(name)
        for file, text in {"slurm.conf": CONFIGURATION.format(folder=folder), **OTHER_FILES}.items():
            (folder / file).write_text(text)
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith(("SLURM", "SBATCH"))
        }
        environment = {
            **inherited,
            "PATH": PATH,
            "SLURM_CONF": f"{folder}/slurm.conf",
            "PYTHON": sys.executable,
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
        }
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [*UNSHARE, "bash", "-c", BOOT], cwd=folder, env=environment, stdin=pipe, stdout=pipe
        ) as first:
            cluster = Cluster(folder, first.pid, environment)
            assert first.stdout.readline() == b"up\n", cluster.logs()
            cluster.wait_for(lambda: cluster.run("sinfo", "-h", "-o", "%t") == "idle", "the node", timeout=60)
            yield cluster
