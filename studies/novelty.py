"""Whether a corpus and a model are really new to a frozen formula."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dropout_decay.data.overlap import shared_passages
from dropout_decay.schedules.frozen import FrozenFormula
from dropout_decay.schedules.schedule import Stage
from dropout_decay.search.cell import Cell


@dataclass(frozen=True)
class Novelty:
    """None where the formula's record is too thin to tell."""

    corpus_is_new: bool | None
    model_is_new: bool | None
    is_holdout: bool
    """Only for a corpus known to share nothing with the calibration's."""
    description: str


def _sizes(stages: Sequence[Stage]) -> list[Stage]:
    return [replace(stage, difficulty=None) for stage in stages]


def _corpus_novelty(frozen: FrozenFormula, cell: Cell) -> tuple[bool | None, str]:
    corpus = cell.corpus_record
    for seen in frozen.corpora:
        if corpus.identity and seen.identity == corpus.identity:
            return False, f"the corpus is the calibration's ({seen.name})"
        if count := shared_passages(seen.passage_hashes(), corpus.passage_hashes()):
            return False, f"the corpus shares documents with the calibration's {seen.name} ({count:,} passages)"
        if not (seen.passages and corpus.passages) and seen.name == corpus.name:
            return False, "the corpus has the name of one in the calibration"
    if not corpus.identity:
        return None, "there is no text of this corpus to check against the calibration's"
    if frozen.corpora and all(seen.passages for seen in frozen.corpora):
        return True, "the corpus is new"
    return None, "the formula has no record of its text to check this corpus against"


def assess(frozen: FrozenFormula, cell: Cell) -> Novelty:
    corpus_is_new, about_corpus = _corpus_novelty(frozen, cell)
    params = cell.stages[0].params
    # The formula sees only a model's size, so another shape of the same size is not new to it.
    model_is_new = all(seen.stages[0].params != params for seen in frozen.cells) if frozen.cells else None
    about_model = {True: "the model is new", False: "the model is not new", None: "its models are not recorded"}
    if corpus_is_new is False and any(_sizes(seen.stages) == _sizes(cell.stages) for seen in frozen.cells):
        label = "not a holdout, but a calibration cell"
    else:
        label = {True: "holdout", False: "not a holdout", None: "not verified as a holdout"}[corpus_is_new]
    return Novelty(
        corpus_is_new, model_is_new, bool(corpus_is_new), f"{label}: {about_corpus}; {about_model[model_is_new]}"
    )
