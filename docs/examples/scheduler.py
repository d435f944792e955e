"""A formula and the expanding prefix, in a plain training loop."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from dropout_decay import DropoutScheduler, ExpandingPrefixSampler

VOCAB, BLOCK, BATCH, STAGE_STEPS = 64, 16, 8, 20
PREFIXES = [8, 32, 512]  # in examples

torch.manual_seed(0)
dataset = torch.randint(VOCAB, (512, BLOCK + 1))
embed, head = nn.Embedding(VOCAB, 32), nn.Linear(32, VOCAB)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), num_layers=2)
model = nn.ModuleDict({"embed": embed, "encoder": encoder, "head": head})
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
causal = nn.Transformer.generate_square_subsequent_mask(BLOCK)

# This warns that the model is far smaller than those on which the formula was tested.
scheduler = DropoutScheduler(
    model,
    "published",
    stage_steps=STAGE_STEPS,
    unique_tokens=[size * BLOCK for size in PREFIXES],
    tokens_per_step=BATCH * BLOCK,
    optimizer=optimizer,
)
sampler = ExpandingPrefixSampler(PREFIXES, stage_steps=STAGE_STEPS, batch_size=BATCH, seed=0)
print("controls", *scheduler.controlled)

for batch in DataLoader(dataset, batch_size=BATCH, sampler=sampler, generator=torch.Generator()):
    logits = head(encoder(embed(batch[:, :-1]), mask=causal))
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    if scheduler.steps_taken % STAGE_STEPS == 0:
        print(f"stage {scheduler.stage}: dropout {scheduler.rate:.3f}, loss {loss:.3f}")
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
