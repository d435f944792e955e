"""A schedule and the expanding prefix, under Lightning. Needs the `lightning` extra."""

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from dropout_decay.lightning import DropoutCallback, ExpandingPrefixLoader

STAGE_STEPS = 10


class Bigrams(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(64, 32), nn.Dropout(), nn.Linear(32, 64))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        if self.global_step % STAGE_STEPS == 0:
            print(f"stage {self.global_step // STAGE_STEPS + 1}: dropout {self.layers[1].p:.3f}, loss {loss:.3f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


torch.manual_seed(0)
trainer = Trainer(
    max_epochs=1,
    devices=1,
    callbacks=[DropoutCallback([0.3, 0.15, 0.02], stage_steps=STAGE_STEPS)],
    logger=CSVLogger("outputs"),
    log_every_n_steps=STAGE_STEPS,
    enable_progress_bar=False,
)
dataset = torch.randint(64, (256, 17))
trainer.fit(Bigrams(), ExpandingPrefixLoader(trainer, dataset, [16, 64, 256], stage_steps=STAGE_STEPS, batch_size=8))
