"""A host whose link is cut for good, on test hosts made of network namespaces."""

import pytest

import toys
from benchmarks.common.hosts import Hosts, unavailable
from launching import ROOT

pytestmark = pytest.mark.openmpi

SCRIPT = """
import subprocess, sys, toys, decentsgd.train
from decentsgd.comm.attaching import attach

def cut(batch, x):
    if batch == 22 and attach().rank == 2:
        subprocess.run("ip link set eth0 down".split(), check=True)
    return x

with toys.watching(cut):
    decentsgd.train.main()
"""


@pytest.mark.parametrize("survive", [False, True])
def test_the_job_ends_and_with_survive_keeps_its_work(tmp_path, monkeypatch, capfd, survive):
    if reason := unavailable():
        pytest.skip(reason)
    (tmp_path / "job.py").write_text(SCRIPT)
    flags = [
        *toys.FLAGS,
        "--epochs",
        "5",
        "--timeout",
        "12",
        "--out",
        tmp_path / "run",
        *["--survive"] * survive,
    ]
    # Not through a pipe, which the daemon of the host that is cut off would keep open.
    with Hosts(3, rate=None) as hosts:
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
        job = hosts.run(
            [tmp_path / "job.py", *flags], 120, capture=False, launcher_flags=["--with-ft", "ulfm"] * survive
        )
    error = capfd.readouterr().err
    assert job.returncode and "rank 2 did not answer a roll call" in error and "Traceback" not in error
    assert (toys.manifest(toys.checkpoints(tmp_path / "run")[-1])["step"] > 20) == survive
    toys.train(None, tmp_path / "run", "--epochs", "5", "--resume", "--virtual", "3")
    assert toys.metrics(tmp_path / "run")[-1]["epoch"] == 5
