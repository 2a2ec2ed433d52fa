"""A Hugging Face Trainer script, moved to gossip. The two lines that changed are marked `was:`.

pip install ".[mpich,transformers]"
mpirun -np 2 python examples/with_trainer.py runs/with-trainer
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from decentsgd.integrations.transformers import GossipTrainer  # was: from transformers import Trainer

rows = [{"input_ids": row, "labels": row} for row in (torch.arange(512)[:, None] + torch.arange(8)) % 32]
torch.manual_seed(0)
config = GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)  # it learns to count
args = TrainingArguments(sys.argv[1], learning_rate=0.01, max_steps=40, logging_steps=10, report_to="none")

trainer = GossipTrainer(model, args, train_dataset=rows, gossip={"traffic": 0.05})  # was: Trainer(...)
trainer.train()
trainer.evaluate(rows[:32])
trainer.save_model()
