"""Search with a function that trains one stage at a time, so that runs which begin alike share their early stages."""

import difflib
import inspect

import torch
from torch import nn

import dropout_decay as dd

PREFIXES, STAGE_STEPS, BATCH, BLOCK, WIDTH = [100, 200, 400, 800, 1600], 30, 16, 16, 32
TOKENS = torch.tensor(list(inspect.getsource(difflib).encode("ascii", "ignore")[:10_000]))


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(128, WIDTH), nn.Parameter(torch.zeros(BLOCK, WIDTH))
        self.block, self.head = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True), nn.Linear(WIDTH, 128)

    def forward(self, windows):
        length = windows.size(1) - 1
        causal = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.block(self.embed(windows[:, :-1]) + self.position[:length], causal)
        return nn.functional.cross_entropy(self.head(hidden).mT, windows[:, 1:])


def train(schedule, seed, stage, start, end):
    torch.manual_seed(seed)
    model, windows = CharModel(), TOKENS.unfold(0, BLOCK + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = dd.DropoutScheduler(model, schedule, STAGE_STEPS, optimizer=optimizer)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if start:
        saved = torch.load(start)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["random"])
    batches = torch.Generator().manual_seed(seed * len(PREFIXES) + stage)
    for _ in range(STAGE_STEPS):
        model(windows[torch.randint(PREFIXES[stage] - BLOCK, (BATCH,), generator=batches)]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"random": torch.get_rng_state()}, end)
    return model.eval()(windows[-4096::BLOCK]).item()


cell = dd.OwnCell(
    train,
    model="transformer-32",
    corpus="difflib",
    params=sum(weight.numel() for weight in CharModel().parameters()),
    unique_tokens=PREFIXES,
    stage_tokens=STAGE_STEPS * BATCH * BLOCK,
)
if __name__ == "__main__":
    torch.set_num_threads(1)  # the model is too small to share among cores
    result = dd.run_search(cells=[cell], output_dir="outputs/own-stages")
    print("The winner's rates:", *result.studies[0].schedule["dropout"])
    print(f"{result.stages_trained} stages were trained, and {result.stages_reused} reused.")
