"""A formula that follows a stream whose final size nobody knows."""

import torch
from torch import nn

from dropout_decay import DropoutScheduler

VOCAB, BATCH, STAGE_STEPS = 64, 128, 20

torch.manual_seed(0)
stream = torch.randint(VOCAB, (100,))
model = nn.Sequential(nn.Embedding(VOCAB, 64), nn.Dropout(), nn.Linear(64, VOCAB))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = DropoutScheduler(
    model, "published", stage_steps=STAGE_STEPS, unique_tokens=len(stream), tokens_per_step=BATCH, optimizer=optimizer
)

for n_new_tokens in (200, 700, 3000):
    stream = torch.cat([stream, torch.randint(VOCAB, (n_new_tokens,))])
    scheduler.report(len(stream))
    print(f"stage {scheduler.stage}: dropout {scheduler.rate:.3f}, {len(stream)} tokens")
    for _ in range(STAGE_STEPS):
        places = torch.randint(len(stream) - 1, (BATCH,))
        nn.functional.cross_entropy(model(stream[places]), stream[places + 1]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
