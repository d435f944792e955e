"""A user's model, data and `TrainingArguments`, as a function from a schedule and a seed to losses."""

import dataclasses
import gc
import hashlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import accumulate
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import IterableDataset, Subset
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.utils import logging

from dropout_decay.base.code_fingerprint import code_fingerprint, leaving_fingerprint_alone
from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.huggingface.trainer import DropoutCallback, ExpandingPrefixTrainer
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.schedules.timeline import Counts, Timeline, one_or_each
from dropout_decay.schedules.training.batches import Examples
from dropout_decay.schedules.training.callback import divide_steps
from dropout_decay.schedules.training.discovery import (
    count_params,
    is_mostly_frozen,
    n_required_arguments,
    sign_of_fine_tuning,
)
from dropout_decay.schedules.training.sites import Controlled

# A search's runs save, log and publish nothing.
_QUIET = {
    **dict.fromkeys(("save_strategy", "eval_strategy", "logging_strategy"), "no"),
    **dict.fromkeys(("load_best_model_at_end", "push_to_hub", "eval_on_start", "batch_eval_metrics"), False),
    **dict.fromkeys(("disable_tqdm", "prediction_loss_only"), True),
    "report_to": "none",
}
_LARGE_MODEL = 10_000_000
_NO_PART_OF_A_RESULT = ("output_dir", "logging_", "run_name", "save_", "eval_steps", "hub_", "seed", "data_seed")


class Survey(NamedTuple):
    facts: dict[str, Any]
    """As `OwnCell` takes them."""
    present: Schedule
    """Stands for the user's own settings. It sets no learning rate, as every searched schedule does."""
    like_present: Schedule
    is_fine_tuning: bool
    is_mostly_frozen: bool


class _Validation(TrainerCallback):
    def __init__(self, ends: Iterable[int], evaluate: Callable[[], float]) -> None:
        self._ends, self._evaluate = set(ends), evaluate
        self.losses: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step in self._ends:
            self.losses.append(self._evaluate())


def _check_dataset(name: str, dataset: Any, least: int) -> None:
    if isinstance(dataset, dict | str | IterableDataset) or not isinstance(dataset, Sized):
        raise InputError(f"{name} must be one dataset with a length and an index, not {type(dataset).__name__}.")
    if len(dataset) < least:
        raise InputError(f"{name} needs at least {least} example{'s' * (least > 1)}, and has {len(dataset)}.")


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Loading a checkpoint would draw one in every run, across the search's own."""
    earlier = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)


class TrainerRuns:
    _is_large = False

    def __init__(
        self,
        model_init: Callable[[], nn.Module],
        train_dataset: Any,
        eval_dataset: Any,
        args: TrainingArguments | None,
        collator: Any,
        prefix_sizes: Iterable[int] | None,
        stage_steps: Counts | None,
        version: str | None,
    ) -> None:
        if isinstance(model_init, nn.Module) or not callable(model_init):
            raise InputError("model_init is a function that builds the model, since each run needs a fresh one.")
        _check_dataset("train_dataset", train_dataset, 1)
        _check_dataset("eval_dataset", eval_dataset, 2)
        if eval_dataset is train_dataset:
            raise InputError(
                "eval_dataset is train_dataset, so the search would reward memorising. Hold some text out."
            )
        if not isinstance(args := args or TrainingArguments("unused", report_to="none"), TrainingArguments):
            raise InputError(f"args must be TrainingArguments, not {type(args).__name__}.")
        if args.world_size > 1:
            raise InputError("Start tune in one process. To use several devices, pass workers.")
        self._model_init, self._collator, self._train, self._eval = model_init, collator, train_dataset, eval_dataset
        self._containers: list[Any] = []
        self._code = version or f"model_init's hash {code_fingerprint(model_init, self._containers)}"
        # Built anew for each run, so that a worker finds its own device.
        self._kind: Callable[..., TrainingArguments] = type(args)
        self._arguments: dict[str, Any] = {
            of.name: getattr(args, of.name) for of in dataclasses.fields(args) if of.init
        } | _QUIET
        self._arguments |= {"eval_steps": None, "metric_for_best_model": None, "greater_is_better": None}
        sizes = None if prefix_sizes is None else one_or_each("prefix_sizes", prefix_sizes)
        self._prefixes = (sizes,) if isinstance(sizes, int) else sizes

        n_batches = len(train_dataset) / args.train_batch_size
        n_batches = math.floor(n_batches) if args.dataloader_drop_last else math.ceil(n_batches)
        per_epoch = math.ceil(n_batches / args.gradient_accumulation_steps)
        n_steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        n_stages = len(self._prefixes) if self._prefixes else None
        if stage_steps is None:
            stage_steps = divide_steps(n_steps, n_stages or 1)
        elif isinstance(length := one_or_each("stage_steps", stage_steps), int) and not n_stages:
            stage_steps = divide_steps(n_steps, max(1, round(n_steps / length)))
        self.timeline = Timeline(stage_steps, n_stages)
        self._arguments["max_steps"] = self.timeline.n_steps

    def _new_model(self) -> nn.Module:
        if self._is_large:  # the last one lies in cycles of references, and two may not fit
            gc.collect()
        # The Trainer's `model_init` may take a trial.
        with _without_progress_bars():
            model = self._model_init(*[None] * min(n_required_arguments(self._model_init), 1))
        if not isinstance(model, nn.Module):
            raise InputError(f"model_init must return a model, not {type(model).__name__}.")
        self._is_large = sum(weight.numel() for weight in model.parameters()) > _LARGE_MODEL
        return model

    @contextmanager
    def _trainer(self, seed: int) -> Iterator[Trainer]:
        with TemporaryDirectory(prefix="dropout-decay-") as folder, leaving_fingerprint_alone(self._containers):
            args = self._kind(**self._arguments | {"output_dir": folder, "seed": seed, "data_seed": seed})
            args.dataloader_pin_memory &= args.device.type not in ("cpu", "mps")  # which would warn in every run
            set_seed(seed)
            given = {"model": self._new_model(), "train_dataset": self._train, "data_collator": self._collator}
            if self._prefixes:
                stages = {"prefix_sizes": self._prefixes, "stage_steps": self.timeline.lengths}
                trainer: Trainer = ExpandingPrefixTrainer(args=args, **given, **stages)
            else:
                trainer = Trainer(args=args, **given)
            trainer.remove_callback(PrinterCallback)
            yield trainer

    def __call__(self, schedule: Schedule, seed: int) -> dict[str, Any]:
        half, lengths = len(self._eval) // 2, self.timeline.lengths
        with self._trainer(seed) as trainer:

            def loss_on(examples: range) -> float:
                return float(trainer.evaluate(Subset(self._eval, examples))["eval_loss"])

            trainer.add_callback(validation := _Validation(accumulate(lengths), lambda: loss_on(range(half))))
            if schedule.lr:
                trainer.add_callback(DropoutCallback(schedule, lengths))
            trainer.train()
            return {"val": validation.losses, "claim": loss_on(range(half, len(self._eval)))}

    def survey(self) -> Survey:
        """Builds the model, so that a mistake shows before anything trains or is written."""
        with leaving_fingerprint_alone(self._containers):
            # Weakly, so that two large models need not fit at once.
            first = weakref.ref(self._new_model())
        with self._trainer(0) as trainer:
            if first() is trainer.model:
                raise InputError("model_init returned the same model twice. It must build a fresh one at each call.")
            model, args, loader = trainer.model, trainer.args, trainer.get_train_dataloader()
            assert model is not None
            examples, counts = Examples.of(loader, args.train_batch_size), self._prefixes or [len(self._train)]
            each = examples and examples.tokens_each(max(counts))
            if not (examples and each):
                raise InputError("tune needs batches with input_ids. Tokenize the datasets, or pass a data_collator.")
            batch = loader.collate_fn([loader.dataset[0]])
            if "labels" not in batch or "eval_loss" not in trainer.evaluate(Subset(self._eval, range(1))):
                raise InputError("The batches have no labels. Give each example labels, or pass a data_collator.")
            weights, data = _weights_hash(model), _data_hash(loader, trainer.get_eval_dataloader(self._eval))

        n_stages, per_step = len(self.timeline.lengths), args.train_batch_size * args.gradient_accumulation_steps
        tokens_per_step = round(each.real * (per_step if self._prefixes else min(per_step, len(self._train))))
        unique = [round((examples.unique_tokens(count) or each.times(count)).real) for count in counts]
        config = getattr(model, "config", None)
        name = str(getattr(config, "name_or_path", "")).rstrip("/").rpartition("/")[2] or type(model).__name__
        facts = {
            "model": name + "+adapters" * hasattr(model, "peft_config"),
            "corpus": "train_dataset",
            "params": count_params(model),
            "unique_tokens": unique if self._prefixes else unique * n_stages,
            "stage_tokens": [length * tokens_per_step for length in self.timeline.lengths],
            "tokens_per_step": tokens_per_step,
            "version": f"{self._code}, arguments {self._settings_hash()}, model {weights}, data {data}",
        }
        # This also refuses a model whose sites cannot be found.
        own = [of.get() for of in Controlled(model, None, (), {}, True).holders]
        rates, n_steps = [round(fmean(map(float, own)), 6)] * n_stages, self.timeline.n_steps
        # Half a step is as good as none, whereas a search would take 0 for a knob that is not set.
        is_constant, half_a_step = "constant" in str(args.lr_scheduler_type).lower(), 0.5 / n_steps
        like_present = Schedule(
            "start",
            rates,
            lr=args.learning_rate,
            warmup=min(1.0, max(half_a_step, args.get_warmup_steps(n_steps) / n_steps)),
            cooldown=half_a_step if is_constant else 1.0,
            weight_decay=[args.weight_decay] * n_stages,
        )
        is_fine_tuning = bool(sign_of_fine_tuning(model))
        return Survey(facts, Schedule("present", rates), like_present, is_fine_tuning, is_mostly_frozen(model))

    def _settings_hash(self) -> str:
        settings = {name: of for name, of in self._arguments.items() if not name.startswith(_NO_PART_OF_A_RESULT)}
        return content_hash([repr(settings), self._prefixes, self.timeline.lengths])[:8]


def _update(digest: Any, tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
            digest.update(str(tensor.shape).encode())
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())


def _weights_hash(model: nn.Module) -> str:
    """A checkpoint may change under its name, which a hash of code cannot see."""
    digest = hashlib.sha256(str(getattr(model, "config", "")).encode())
    digest.update(bytes(weight.requires_grad for weight in model.parameters()))
    _update(digest, model.parameters())
    return digest.hexdigest()[:8]


def _data_hash(*loaders: Any) -> str:
    """Of what the model is shown."""
    digest = hashlib.sha256()
    set_seed(0)  # a collator may draw numbers
    for loader in loaders:
        digest.update(str(size := len(loader.dataset)).encode())
        for index in range(size):
            batch = loader.collate_fn([loader.dataset[index]])
            _update(digest, (batch[key] for key in sorted(batch)))
    return digest.hexdigest()[:8]
