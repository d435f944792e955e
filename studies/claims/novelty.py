"""Whether a corpus and a model are really new to a candidate."""

from dropout_decay.data.overlap import shared_share
from dropout_decay.schedules.formula.frozen import CorpusRecord, Provenance, unpack_hashes
from dropout_decay.schedules.schedule import sizes_of
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.rows import Novelty

_LINES_SHARED_BY_CHANCE, _LINES_OF_SHARED_DOCUMENTS = 0.01, 0.1
_LEAST_CHECKED = 0.5  # of the text
_NO_TEXT = "there is no text of this corpus to check against the calibration's"
_NO_RECORD = "the candidate has no record of its text to check this corpus against"


def _against(seen: CorpusRecord, cell: Cell) -> tuple[bool | None, str]:
    corpus, text = cell.corpus_record, cell.text_sample
    if (corpus.identity and seen.identity == corpus.identity) or (corpus.files and seen.files == corpus.files):
        return False, f"the corpus is the calibration's ({seen.name})"
    if count := len({*text.passages, *text.unspaced}.intersection(unpack_hashes(seen.passages))):
        return False, f"the corpus shares documents with the calibration's {seen.name} ({count:,} passages)"
    share = shared_share(unpack_hashes(seen.lines), text.lines)
    if share >= _LINES_OF_SHARED_DOCUMENTS:
        return False, f"the corpus shares documents with the calibration's {seen.name} ({share:.0%} of the lines)"
    has_record, has_text = bool(seen.passages or seen.lines), bool(corpus.passages or corpus.lines)
    if not (has_record and has_text) and seen.name == corpus.name:
        return False, "the corpus has the name of one in the calibration"
    if not has_text:
        return None, _NO_TEXT
    if not has_record:
        return None, _NO_RECORD
    if share >= _LINES_SHARED_BY_CHANCE:
        return None, f"{share:.1%} of the lines are also in {seen.name}, and may be stock phrases or shared documents"
    if seen.lines is None and text.share_in_prose < _LEAST_CHECKED:
        return None, "the formula's record of its text cannot show short documents or text without spaces"
    if text.share_sampled < _LEAST_CHECKED:
        return None, "the corpus's documents are too short to tell from the calibration's"
    return True, "the corpus is new"


def _corpus_novelty(frozen: Provenance, cell: Cell) -> tuple[bool | None, str]:
    findings = [_against(seen, cell) for seen in frozen.corpora]
    unknown = None, _NO_RECORD if cell.corpus_record.identity else _NO_TEXT
    return min(findings, key=lambda finding: (False, None, True).index(finding[0]), default=unknown)


def assess(frozen: Provenance, cell: Cell) -> Novelty:
    corpus_is_new, about_corpus = _corpus_novelty(frozen, cell)
    params = cell.stages[0].params
    # The formula sees only a model's size, so another shape of the same size is not new to it.
    model_is_new = all(seen.stages[0].params != params for seen in frozen.cells) if frozen.cells else None
    about_model = {True: "the model is new", False: "the model is not new", None: "its models are not recorded"}
    if corpus_is_new is False and any(sizes_of(seen.stages) == sizes_of(cell.stages) for seen in frozen.cells):
        label = "not a holdout, but a calibration cell"
    else:
        label = {True: "holdout", False: "not a holdout", None: "not verified as a holdout"}[corpus_is_new]
    description = f"{label}: {about_corpus}; {about_model[model_is_new]}"
    return Novelty(corpus_is_new, model_is_new, bool(corpus_is_new), description)
