"""Search, fit, hold out and report on a model of your own: here a character-level GRU."""

import importlib
import inspect
from functools import partial

import torch
from torch import nn

import dropout_decay as dd

PREFIXES, BATCH, BLOCK, HELD_BACK = [100, 150, 200], 32, 8, 4096


class CharModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.dropout = nn.Embedding(128, width), nn.Dropout()
        self.gru, self.head = nn.GRU(width, width, batch_first=True), nn.Linear(width, 128)

    def forward(self, windows):
        hidden, _ = self.gru(self.dropout(self.embed(windows[:, :-1])))
        return nn.functional.cross_entropy(self.head(self.dropout(hidden)).mT, windows[:, 1:])


def train(schedule, seed, *, text, width, stage_steps):
    torch.manual_seed(seed)
    tokens, model = torch.tensor(list(text.encode("ascii", "ignore"))), CharModel(width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    # Ending at a low learning rate keeps noise out of the final loss.
    cooling = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(PREFIXES) * stage_steps)
    scheduler = dd.DropoutScheduler(model, schedule, stage_steps, optimizer=optimizer, exclude="gru")
    # Batches have a generator of their own, so that every schedule sees the same ones.
    batches, windows = torch.Generator().manual_seed(seed), tokens.unfold(0, BLOCK + 1, 1)
    choosing, claiming = windows[-2 * HELD_BACK :: BLOCK].chunk(2)
    losses = []
    for prefix in PREFIXES:
        model.train()
        for _ in range(stage_steps):
            model(windows[torch.randint(prefix - BLOCK, (BATCH,), generator=batches)]).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            cooling.step()
        losses.append(model.eval()(choosing).item())
    return {"val": losses, "claim": model(claiming).item()}


def cell(corpus, width, stage_steps):
    text = inspect.getsource(importlib.import_module(corpus))[:20_000]
    return dd.OwnCell(
        partial(train, text=text, width=width, stage_steps=stage_steps),
        model=f"gru-{width}",
        corpus=corpus,
        text=text,
        params=sum(weight.numel() for weight in CharModel(width).parameters()),
        unique_tokens=PREFIXES,
        stage_tokens=stage_steps * BATCH * BLOCK,
    )


torch.set_num_threads(1)  # the model is too small to share among cores
result = dd.calibrate(
    dd.Study(
        search={"trials": 10, "leaders": 0},
        holdout={"dropout_rates": [0.1, 0.3, 0.5], "selection_seeds": 1, "seeds": [1001, 1002, 1003]},
    ),
    cells=[cell("argparse", 32, 20), cell("argparse", 32, 40), cell("argparse", 64, 20)],
    holdout_cells=[cell("difflib", 48, 30)],
    output_dir="outputs/own-model",
)
print(result.fit.fitted)
print(result.frame()[["control", "gain", "low", "high", "verdict"]])
print("Report:", result.output_dir / "report.html")
