"""launch/mpirun.sh, under whichever MPI library this Python has."""

import json
import os
import subprocess
import sys

import pytest
import stand_in
from stand_in import LAUNCH, starts


def launch(*arguments, cwd, **variables):
    environment = {**os.environ, "PYTHON": sys.executable, **variables}
    # timeout(1) sends SIGTERM, on which a launcher ends its ranks; subprocess would only kill the launcher.
    command = ["timeout", "--kill-after=10", "240", LAUNCH / "mpirun.sh", *arguments]
    return subprocess.run(
        command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def test_it_trains(tmp_path):
    done = launch(
        "2", "--model", "mlp", "--epochs", "1", "--batch-size", "500", "--out", "my run", cwd=tmp_path
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "my run" / "metrics.jsonl").read_text())["ranks"] == 2


@pytest.mark.parametrize(
    ("text", "ranks"),
    [("localhost", 1), ("localhost:3\n", 3), ("# ours\r\n\r\n localhost slots=2 # here\r\n", 2)],
)
def test_a_hostfile_in_either_format_gives_its_ranks(tmp_path, text, ranks):
    stand_in.install(tmp_path)
    (tmp_path / "hosts").write_bytes(text.encode())
    done = launch("hosts", "--graph", "a b", cwd=tmp_path, DECENTSGD_STAGING="1")
    assert done.returncode == 0, done.stderr
    (seen,) = starts(tmp_path)
    assert [(rank["flags"], rank["environment"]["DECENTSGD_STAGING"]) for rank in seen] == [
        (["--graph", "a b"], "1")
    ] * ranks


def test_the_exit_code_is_the_jobs(tmp_path):
    stand_in.install(tmp_path, then="sys.exit(75)")
    assert launch("2", cwd=tmp_path).returncode == 75


@pytest.mark.openmpi
def test_survive_switches_fault_tolerance_on(tmp_path):
    stand_in.install(tmp_path)
    for flags in ([], ["--survive"]):
        assert launch("2", *flags, cwd=tmp_path).returncode == 0
    assert [ranks[0]["environment"]["OMPI_MCA_mpi_ft_enable"] for ranks in starts(tmp_path)] == [None, "1"]


@pytest.mark.parametrize(
    ("arguments", "hostfile", "variables", "message"),
    [
        ([], "", {}, "number of ranks or a hostfile"),
        (["--epochs", "1"], "", {}, "number of ranks or a hostfile"),
        (["0"], "", {}, "neither a positive number"),
        (["absent"], "", {}, "'absent' is neither"),
        (["hosts"], "# nobody\n", {}, "names no host"),
        (["hosts"], "localhost 4\n", {}, "the line 'localhost 4'"),
        (["2"], "", {"PYTHON": "/absent/python"}, "set PYTHON"),
        (["2"], "", {"MPIRUN": "absent-mpirun"}, "found no absent-mpirun"),
    ],
)
def test_bad_input_is_refused(tmp_path, arguments, hostfile, variables, message):
    (tmp_path / "hosts").write_text(hostfile)
    done = launch(*arguments, cwd=tmp_path, **variables)
    assert done.returncode == 2
    assert message in done.stderr
