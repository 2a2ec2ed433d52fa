import json

import pytest

import datafiles
from decentsgd import training
from decentsgd.reporting.command import main as report

pytestmark = pytest.mark.any_mpi


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("dataset", "write"), [("cifar10", "write_cifar10"), ("folder", "write_image_folder")]
)
def test_report_shows_what_train_made_of_generated_files(comm, shared_path, capsys, dataset, write):
    if comm.rank == 0:
        getattr(datafiles, write)(shared_path, train=200, test=30)
    comm.barrier()
    out = shared_path / "run"
    flags = (
        f"--dataset {dataset} --model mlp --lr 0.01 --epochs 3 --graph ring --schedule matcha --budget 0.5"
    )
    assert training.run([*flags.split(), "--data-root", str(shared_path), "--out", str(out)], comm) == 0
    comm.barrier()
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["test_acc"] > 90

    capsys.readouterr()
    assert report([str(out)]) == 0
    cells = [cell.strip() for cell in capsys.readouterr().out.splitlines()[2].split("|")[1:-1]]
    accuracies = [f"{last[key]:.2f}" for key in ("test_acc", "local_test_acc")]
    assert cells[:6] == ["run", "MATCHA, ring, budget 0.5", "2", "3", *accuracies]
    assert "-" not in cells
