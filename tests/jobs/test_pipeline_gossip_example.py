import runpy

import torch
from torch import nn

from launching import ROOT, mpirun

EXAMPLE = ROOT / "examples" / "pipeline_gossip.py"


def test_the_saved_model_is_whole_tied_and_has_learned(tmp_path):
    job = mpirun(4, EXAMPLE, cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    state = torch.load(tmp_path / "pipeline_gossip.pt", weights_only=True)
    assert torch.equal(state["0.weight"], state["4.weight"])

    layers = runpy.run_path(str(EXAMPLE))["layers"]()
    model = nn.Sequential(*(layer if isinstance(layer, nn.Module) else layer() for layer in layers))
    model.load_state_dict(state)
    tokens = torch.tensor(
        [[(start + stride * k) % 16 for k in range(9)] for start in range(16) for stride in (1, 2, 3)]
    )
    right = model(tokens[:, :-1]).argmax(-1) == tokens[:, 1:]
    assert right[:, 1:].float().mean() > 0.9
