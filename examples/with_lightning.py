"""A Lightning script, moved to gossip. The two lines that changed are marked `was:`.

pip install ".[mpich,lightning]"
mpirun -np 2 python examples/with_lightning.py runs/with-lightning
"""

import sys

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from decentsgd.integrations.lightning import GossipStrategy  # was: nothing


class Product(lightning.LightningModule):
    """It learns to multiply two numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 128), nn.GELU(), nn.Linear(128, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


torch.manual_seed(0)
train, held_out = (TensorDataset(x, x.prod(1, keepdim=True)) for x in torch.randn(2, 1024, 2))

strategy = GossipStrategy(traffic=0.05)  # was: strategy = "ddp"
trainer = lightning.Trainer(strategy=strategy, max_epochs=4, default_root_dir=sys.argv[1])
trainer.fit(Product(), DataLoader(train, 32, shuffle=True), DataLoader(held_out, 256))
