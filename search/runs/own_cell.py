"""A cell that a user's own function trains."""

import inspect
import math
import re
import shutil
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from dropout_decay.base.code_fingerprint import code_fingerprint, leaving_fingerprint_alone, names_reached
from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.base.progress import Progress
from dropout_decay.base.record import Record
from dropout_decay.data.overlap import TextSample, sample_text
from dropout_decay.data.readers.iterables import texts_of
from dropout_decay.model.protocol import MOST_STAGES, Positive
from dropout_decay.model.run import Losses, Run
from dropout_decay.schedules.formula.frozen import CorpusRecord
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.search.runs.activity import WorkerStatus, process_name
from dropout_decay.search.runs.cell import Cell, record_corpus
from dropout_decay.search.runs.executor import Executor, Finished, Task
from dropout_decay.search.runs.identity import run_id
from dropout_decay.search.runs.stage_cache import StageCache

Train = Callable[[Schedule, int], Any] | Callable[[Schedule, int, int, Path | None, Path], Any]
# These hold no transformer, unless the user's code names attention.
_GENERAL_PACKAGES = {
    "dropout_decay",
    "lightning",
    "numpy",
    "pandas",
    "pydantic",
    "scipy",
    "tokenizers",
    "torch",
    "tqdm",
}
_OWN_SITES = "the model's own"
_FIRST_FACTS = ("model", "corpus", "params", "unique_tokens", "stage_tokens", "difficulty", "version")


class _Facts(Record):
    model: str = Field(min_length=1)
    corpus: str = Field(min_length=1)
    params: Positive
    unique_tokens: tuple[Positive, ...] = Field(min_length=1, max_length=MOST_STAGES)
    stage_tokens: tuple[Positive, ...]
    difficulty: float | None
    version: str
    tokens_per_step: Positive | None = None
    dropout_sites: str = _OWN_SITES

    @model_validator(mode="after")
    def _stages_agree(self) -> Self:
        if len(self.stage_tokens) != len(self.unique_tokens):
            raise ValueError(f"give one stage_tokens, or one for each of the {len(self.unique_tokens)} stages.")
        return self


class OwnCell(Cell):
    """A model and data of your own.

    `train(schedule, seed)` trains from scratch and returns the validation loss after each stage. It may instead
    return a dict with those as "val", and with "train" (likewise) and "claim" (one final loss, on validation data
    that nothing else uses).

    `train(schedule, seed, stage, start, end)` trains one stage, counted from 0, and returns that stage's loss or such a
    dict. It loads the file or folder `start`, which is None in the first stage, and saves one as `end`. Runs that
    begin alike then share their early stages.

    `unique_tokens` is each stage's prefix, and `stage_tokens` the tokens that a stage trains on, repeats included.
    `text` is the corpus's documents, by which a holdout is verified. Results are stored under a hash of `train`'s
    code and settings, or under `version` if that is given.
    """

    def __init__(
        self,
        train: Train,
        *,
        model: str,
        corpus: str,
        params: int,
        unique_tokens: Sequence[int],
        stage_tokens: int | Sequence[int],
        text: str | Iterable[str] | None = None,
        difficulty: float | None = None,
        tokens_per_step: int | None = None,
        version: str | None = None,
    ) -> None:
        self.trains_by_stage = not _takes(train, 2)
        if self.trains_by_stage and not _takes(train, 5):
            raise InputError(
                "train must be a function of a schedule and a seed, or to train one stage at a time, of "
                "(schedule, seed, stage, start, end)."
            )
        if not isinstance(unique_tokens, Iterable):
            raise InputError(f"unique_tokens is a list, with each stage's prefix, not {unique_tokens!r}.")
        prefixes = tuple(unique_tokens)
        self.train: Callable[..., Any] = train
        self.containers: list[Any] = []
        """The lists and dicts that `train` reaches."""
        if not (text is None or isinstance(text, Iterable)):
            raise InputError(f"text is the corpus as a string, or its documents as strings, not {text!r:.80}.")
        self._text = sample_text([] if text is None else [text] if isinstance(text, str) else texts_of(text))
        self._facts = _Facts(
            model=model,
            corpus=corpus,
            params=params,
            unique_tokens=prefixes,
            stage_tokens=tuple(stage_tokens) if isinstance(stage_tokens, Iterable) else (stage_tokens,) * len(prefixes),
            difficulty=difficulty,
            tokens_per_step=tokens_per_step,
            version=f"train's hash {code_fingerprint(train, self.containers)}" if version is None else version,
            dropout_sites="all" if _may_get_added_sites(train) else _OWN_SITES,
        )

    @cached_property
    def key(self) -> str:
        return content_hash(self.definition())

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        facts = self._facts
        sizes = zip(facts.unique_tokens, accumulate(facts.stage_tokens), strict=True)
        return tuple(
            Stage(
                facts.params, unique, sampled, number, len(facts.unique_tokens), facts.difficulty, facts.tokens_per_step
            )
            for number, (unique, sampled) in enumerate(sizes, 1)
        )

    @cached_property
    def corpus_record(self) -> CorpusRecord:
        name, identity = self._facts.corpus, content_hash(self._text.passages) if self._text.passages else None
        return record_corpus(name, content_hash([name, identity]), identity, self._text)

    @cached_property
    def text_sample(self) -> TextSample:
        return self._text

    @property
    def name(self) -> str:
        first = self.stages[0]
        return f"{self._facts.corpus}/{self.model_name}/{first.unique_tokens}/{first.sampled_tokens}"

    @property
    def model_name(self) -> str:
        return self._facts.model

    def definition(self) -> dict[str, Any]:
        return self._facts.stable_fields(_FIRST_FACTS) | {"corpus fingerprint": self.corpus_record.fingerprint}

    def bits_per_byte_per_nat(self, *, claim: bool = False) -> float:
        return math.nan


def _takes(function: Any, n_arguments: int) -> bool:
    try:
        inspect.signature(function, annotation_format=Format.FORWARDREF).bind(*range(n_arguments))
    except TypeError, ValueError:
        return False
    return True


def _may_get_added_sites(train: Train) -> bool:
    """0.1.0 added none, so its results for a transformer must not be taken for today's. Its others still hold."""
    names, packages = names_reached(train)
    attends = any(re.search(r"attention|attn|transformer|^softmax$", name.lower()) for name in names)
    return bool(names & {"DropoutScheduler", "DropoutCallback"}) and (attends or not packages <= _GENERAL_PACKAGES)


def _as_losses(returned: Any, n_stages: int | None) -> Losses:
    """Of a whole run, or else of one stage."""

    def loss(value: Any) -> float:
        return float(value) if math.isfinite(float(value)) else math.inf

    def losses(values: Any) -> tuple[float, ...]:
        return tuple(map(loss, values if n_stages else [values]))

    given = dict(returned) if isinstance(returned, Mapping) else {"val": returned}
    with suppress(LookupError, TypeError, ValueError, RuntimeError):
        val = losses(given.pop("val"))
        train = losses(given.pop("train")) if "train" in given else (math.nan,) * (n_stages or 1)
        claim = loss(given.pop("claim", val[-1]))
        if len(val) == len(train) == (n_stages or 1) and not given:
            return Losses(val, train, claim, ())
    wanted = f"after each of {n_stages} stages, or a dict with those" if n_stages else "of its stage, or a dict with it"
    raise InputError(
        f"train must return the validation loss {wanted} as 'val' and optionally 'train' and 'claim'. "
        f"It returned {returned!r:.200}."
    )


_DIVERGED = Losses((math.inf,), (math.nan,), math.inf, ())


class OwnExecutor(Executor):
    def __init__(self, cache: StageCache, progress: Progress) -> None:
        super().__init__(progress)
        self.cache = cache

    def workers(self) -> list[WorkerStatus]:
        return [WorkerStatus(process_name(), "your function", 1)]

    def train(self, tasks: Sequence[Task]) -> Iterator[Finished]:
        for task in tasks:
            cell = task.cell
            assert isinstance(cell, OwnCell)
            with self.progress.showing(task.label), leaving_fingerprint_alone(cell.containers):
                for key, run in task.runs.items():
                    if cell.trains_by_stage:
                        losses, n_trained = self._train_stages(cell, run, task.stages.stop)
                    else:
                        n_trained = len(cell.stages)
                        losses = _as_losses(cell.train(run.schedule, run.seed), n_trained)
                    self.progress.expect((n_trained - len(task.stages)) * task.stage_work)
                    self.progress.advance(n_trained * task.stage_work)
                    yield Finished({key: losses}, n_trained)

    def _train_stages(self, cell: OwnCell, run: Run, n_stages: int) -> tuple[Losses, int]:
        """From the latest checkpoint in the cache. Returns the losses, and the number of stages that it trained."""
        keys = [run_id(cell.key, run, stop) for stop in range(1, n_stages + 1)]
        known = [of for of in takewhile(bool, map(self.cache.losses, keys)) if of]
        n_trained = 0
        if len(known) < n_stages and not (known and math.isinf(known[-1].final)):
            with TemporaryDirectory(prefix="dropout-decay-") as scratch:
                paths = [Path(scratch, str(stage), "checkpoint") for stage in range(n_stages)]
                first = next((at + 1 for at in range(len(known))[::-1] if self._fetch(keys[at], paths[at])), 0)
                for stage in range(first, n_stages):
                    paths[stage].parent.mkdir()
                    start = paths[stage - 1] if stage else None
                    losses = _as_losses(cell.train(run.schedule, run.seed, stage, start, paths[stage]), None)
                    n_trained += 1
                    if start:
                        shutil.rmtree(start.parent, ignore_errors=True)
                    # The checkpoint first, so that a stage whose losses are stored can be resumed from.
                    if math.isfinite(losses.final) and stage + 1 < len(cell.stages):
                        self._store(keys[stage], paths[stage])
                    if stage == len(known):  # else it was trained again only for want of a checkpoint
                        known.append(losses)
                        self.cache.put_losses(keys[stage], losses)
                    if math.isinf(losses.final):
                        break
        return Losses.join(known + [_DIVERGED] * (n_stages - len(known))), n_trained

    def _store(self, key: str, path: Path) -> None:
        """Its files go in as tensors of bytes, so that the cache checks and evicts them like any checkpoint."""
        if not (files := [file for file in (path, *path.rglob("*")) if file.is_file()]):
            raise InputError("train must save a file or a folder as `end`, from which the next stage can start.")
        if 2 * (n_bytes := sum(file.stat().st_size for file in files)) <= self.cache.budget_bytes:
            self.cache.make_room(n_bytes)
            contents = {file.relative_to(path.parent).as_posix(): np.fromfile(file, np.uint8) for file in files}
            self.cache.put_checkpoint(key, {name: torch.from_numpy(data) for name, data in contents.items()})

    def _fetch(self, key: str, path: Path) -> bool:
        files = self.cache.checkpoint(key) or {}
        for name, data in files.items():
            (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
            data.numpy().tofile(path.parent / name)
        return bool(files)
