"""Dropout schedules and the expanding prefix, for Lightning."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.timeline import Counts, Timeline, one_or_each
from dropout_decay.schedules.training.callback import Prefixes, SchedulingCallback, TrainerFacts, needing_extra
from dropout_decay.schedules.training.sampler import ExpandingPrefixSampler

with needing_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer

__all__ = ["DropoutCallback", "ExpandingPrefixLoader"]


class DropoutCallback(SchedulingCallback, Callback):
    """Takes `DropoutScheduler`'s arguments, without the model and optimizer, and works out the sizes that are left out.

    It logs `dropout` at each step, and `learning_rate` if the schedule sets that. Lightning's checkpoints leave out
    torch's random state. This adds it, so that a resumed run draws the same masks.
    """

    _random_states: list[dict[str, torch.Tensor]] | None = None
    _resumed: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        wrapper = getattr(trainer.train_dataloader, "sampler", None)
        if isinstance(getattr(getattr(wrapper, "dataset", None), "_sampler", wrapper), ExpandingPrefixSampler):
            raise InputError(
                "Lightning would restart an ExpandingPrefixSampler on a resume, and shuffle its stages together on "
                "several devices. Use dropout_decay.lightning.ExpandingPrefixLoader in place of the DataLoader."
            )
        loader, n_steps = trainer.train_dataloader, trainer.estimated_stepping_batches
        facts = TrainerFacts(
            # With its wrappers, where FSDP keeps the parameters.
            model=pl_module if trainer.model is None else trainer.model,
            optimizers=trainer.optimizers,
            n_steps=int(n_steps) if 0 < n_steps < math.inf else None,
            loader=loader,
            batch_size=getattr(getattr(loader, "batch_sampler", None), "batch_size", None),
            batches_per_step=trainer.accumulate_grad_batches * trainer.world_size,
            prefixes=loader.prefixes if isinstance(loader, ExpandingPrefixLoader) else None,
        )
        resumed, self._resumed = self._resumed, None
        self._start(facts, resumed if trainer.global_step else None)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._random_states and len(self._random_states) == trainer.world_size:
            for name, generator in _generators(pl_module.device).items():
                if name in (saved := self._random_states[trainer.global_rank]):
                    generator.set_rng_state(saved[name].cpu())
        self._random_states = None
        self._check_first_batch(batch)
        for name, value in self._seek(trainer.global_step).items():
            pl_module.log(name, value, on_step=True, on_epoch=False, batch_size=1, logger=bool(trainer.loggers))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        own = {name: generator.get_rng_state() for name, generator in _generators(pl_module.device).items()}
        states = [own] * trainer.world_size
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_gather_object(states, own)
        # A checkpoint of weights alone has no callbacks.
        if "callbacks" in checkpoint:
            checkpoint["callbacks"][self.state_key] = self._state_to_save() | {"random_states": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed, self._random_states = state_dict, state_dict["random_states"]


def _generators(device: torch.device) -> dict[str, Any]:
    return {device.type: torch.get_device_module(device), "cpu": torch}


class ExpandingPrefixLoader(DataLoader[Any]):
    """A loader whose stage i draws from the first `prefix_sizes[i]` examples. One epoch is the whole run.

    It takes the step, the ranks and the accumulation from `trainer`. Later epochs stay on the last prefix.
    `batch_size` is each device's, and `options` are `DataLoader`'s.
    """

    def __init__(
        self,
        trainer: Trainer,
        dataset: Any,
        prefix_sizes: Iterable[int],
        *,
        stage_steps: Counts,
        batch_size: int,
        seed: int = 0,
        **options: Any,
    ) -> None:
        self._settings: dict[str, Any] = {
            "prefix_sizes": one_or_each("prefix_sizes", prefix_sizes),
            "stage_steps": one_or_each("stage_steps", stage_steps),
            "batch_size": batch_size,
            "accumulation_steps": trainer.accumulate_grad_batches,
            "seed": seed,
        }
        sampler = _TrainersSampler(trainer, self._settings)
        sampler.for_this_rank().check_fits(dataset)
        sizes = sampler.for_this_rank().prefix_sizes
        self.prefixes = Prefixes(sizes, Timeline(self._settings["stage_steps"], len(sizes)))
        # Otherwise each new pass would take a seed from the generator that draws the dropout masks.
        options.setdefault("generator", torch.Generator().manual_seed(seed))
        super().__init__(dataset, batch_size=batch_size, sampler=sampler, **options)

    def state_dict(self) -> dict[str, Any]:
        return {"accumulation_steps": self._settings["accumulation_steps"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The position is the trainer's, but Lightning counts it in batches."""
        if state != self.state_dict():
            raise InputError(
                f"The checkpoint was made with accumulate_grad_batches={state.get('accumulation_steps')}. "
                "Resume with the same."
            )


class _TrainersSampler(DistributedSampler[int]):
    """Lightning wraps any other kind of sampler in one that shuffles it."""

    def __init__(self, trainer: Trainer, settings: dict[str, Any]) -> None:
        self._trainer, self._settings = trainer, settings
        self.shuffle = False

    def for_this_rank(self) -> ExpandingPrefixSampler:
        """Made late, since the processes may start after the loader is built."""
        trainer = self._trainer
        return ExpandingPrefixSampler(**self._settings, num_replicas=trainer.world_size, rank=trainer.global_rank)

    def __iter__(self) -> Iterator[int]:
        sampler, step = self.for_this_rank(), self._trainer.global_step
        return sampler.indices(range(step, (step // sampler.n_steps + 1) * sampler.n_steps))

    def __len__(self) -> int:
        """Of a whole epoch: after a resume, Lightning adds the batches that were done."""
        return len(self.for_this_rank())
