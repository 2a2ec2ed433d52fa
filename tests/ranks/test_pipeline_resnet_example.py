import runpy
from functools import partial

import pytest

from decentsgd.pipeline import Pipeline
from launching import ROOT

pytestmark = pytest.mark.any_mpi

SMALL = ["--steps", "2", "--batch-size", "4", "--microbatches", "2", "--image-size", "32"]


@pytest.mark.ranks(6)
@pytest.mark.parametrize("loss_scale", [1, 2])
def test_the_example_passes_only_with_the_right_gradients(comm, loss_scale, monkeypatch, capsys):
    from torchvision import models

    monkeypatch.setattr(models, "resnet50", partial(models.resnet50, width_per_group=2))
    train_step = Pipeline.train_step
    monkeypatch.setattr(Pipeline, "train_step", lambda *given: train_step(*given, loss_scale=loss_scale))
    code = runpy.run_path(str(ROOT / "examples" / "resnet50_pipeline.py"))["main"](SMALL, comm)
    if comm.rank == 0:
        verdict = capsys.readouterr().out.splitlines()[-1]
        assert (code, verdict) == (
            (0, "The losses agree.") if loss_scale == 1 else (1, "The losses have parted.")
        )
