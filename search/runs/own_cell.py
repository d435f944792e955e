"""A cell that a user's own function trains."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

from pydantic import Field, model_validator

from dropout_decay.base.code_fingerprint import code_fingerprint, leaving_fingerprint_alone
from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.base.progress import Progress
from dropout_decay.base.record import Record
from dropout_decay.data.overlap import TextSample, sample_text
from dropout_decay.data.readers.iterables import texts_of
from dropout_decay.model.protocol import MOST_STAGES, Positive
from dropout_decay.model.run import Losses
from dropout_decay.schedules.formula.frozen import CorpusRecord
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.search.runs.activity import WorkerStatus, process_name
from dropout_decay.search.runs.cell import Cell, record_corpus
from dropout_decay.search.runs.executor import Executor, Finished, Task
from dropout_decay.search.runs.stage_cache import StageCache

Train = Callable[[Schedule, int], Any]


_FIRST_FACTS = ("model", "corpus", "params", "unique_tokens", "stage_tokens", "difficulty", "version")


class _Facts(Record):
    model: str = Field(min_length=1)
    corpus: str = Field(min_length=1)
    params: Positive
    unique_tokens: tuple[Positive, ...] = Field(min_length=1, max_length=MOST_STAGES)
    stage_tokens: tuple[Positive, ...]
    difficulty: float | None
    version: str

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
        version: str | None = None,
    ) -> None:
        try:
            inspect.signature(train).bind("schedule", "seed")
        except (TypeError, ValueError) as error:
            raise InputError(f"train must be a function of a schedule and a seed ({error}).") from None
        if not isinstance(unique_tokens, Iterable):
            raise InputError(f"unique_tokens is a list, with each stage's prefix, not {unique_tokens!r}.")
        prefixes = tuple(unique_tokens)
        self.train = train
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
            version=f"train's hash {code_fingerprint(train, self.containers)}" if version is None else version,
        )

    @cached_property
    def key(self) -> str:
        return content_hash(self.definition())

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        facts = self._facts
        sizes = zip(facts.unique_tokens, accumulate(facts.stage_tokens), strict=True)
        return tuple(
            Stage(facts.params, unique, sampled, number, len(facts.unique_tokens), facts.difficulty)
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


def _as_losses(returned: Any, n_stages: int) -> Losses:
    def loss(value: Any) -> float:
        return float(value) if math.isfinite(float(value)) else math.inf

    given = dict(returned) if isinstance(returned, Mapping) else {"val": returned}
    try:
        val = tuple(map(loss, given.pop("val")))
        train = tuple(map(loss, given.pop("train"))) if "train" in given else (math.nan,) * n_stages
        claim = loss(given.pop("claim", val[-1]))
        if len(val) == len(train) == n_stages and not given:
            return Losses(val, train, claim, ())
    except (LookupError, TypeError, ValueError):
        pass
    raise InputError(
        f"train must return the validation loss after each of {n_stages} stages, or a dict with those as 'val' and "
        f"optionally 'train' and 'claim'. It returned {returned!r:.200}."
    )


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
                    losses = _as_losses(cell.train(run.schedule, run.seed), len(cell.stages))
                    self.progress.advance(cell.run_work)
                    yield Finished({key: losses}, len(cell.stages))
