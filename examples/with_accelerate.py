"""A loop written with accelerate, moved to gossip. The lines that changed are marked `was:`.

pip install ".[mpich,accelerate]"
mpirun -np 2 python examples/with_accelerate.py runs/with-accelerate
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from decentsgd.integrations.accelerate import metrics, prepare  # was: nothing

torch.manual_seed(0)
train, held_out = (TensorDataset(x, x.prod(1, keepdim=True)) for x in torch.randn(2, 1024, 2))
model = nn.Sequential(nn.Linear(2, 128), nn.GELU(), nn.Linear(128, 1))  # it learns to multiply two numbers
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = DataLoader(train, 16, shuffle=True)

accelerator = Accelerator(gradient_accumulation_steps=2)
# was: model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
model, optimizer, loader, gossip = prepare(accelerator, model, optimizer, loader, traffic=0.05)

for epoch in range(3):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    x, y = (each.to(accelerator.device) for each in held_out.tensors)
    accelerator.log(metrics(accelerator), step=gossip.steps)  # was: nothing
    with torch.no_grad(), gossip.averaged():  # was: with torch.no_grad():
        accelerator.print(f"epoch {epoch}: held-out loss {nn.functional.mse_loss(model(x), y):.3f}")

gossip.average()  # was: nothing
accelerator.save_model(model, sys.argv[1])
