"""What a job tells its workers, and how a worker finds the same tokens on its own machine."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from dropout_decay.data.corpus import Corpus
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.record import Record
from dropout_decay.search.cell import GptCell


class CellBrief(Record):
    name: str
    protocol: Protocol
    corpus: Corpus
    fingerprint: str

    @classmethod
    def of(cls, cell: GptCell) -> Self:
        sources = cell.source.sources
        anywhere = sources if cell.source.is_named else tuple(str(Path(of).expanduser().absolute()) for of in sources)
        tokenizer = cell.source.tokenizer
        if tokenizer and Path(tokenizer).expanduser().exists():
            tokenizer = str(Path(tokenizer).expanduser().absolute())
        corpus = replace(cell.source, sources=anywhere, tokenizer=tokenizer)
        return cls(name=cell.name, protocol=cell.protocol, corpus=corpus, fingerprint=cell.corpus.fingerprint)


class Brief(Record):
    cells: dict[str, CellBrief]
    engine_version: int
    device: str
    """A kind, or "auto"."""
    precision: str
    cache_dir: Path | None
    cache_gib: float
    heartbeat_seconds: float
    n_workers: int
    """That the job starts itself."""


def _matching(wanted: CellBrief, corpus: Corpus, cache_dir: Path | None) -> GptCell:
    cell = GptCell.prepare(corpus, wanted.protocol, cache_dir, begun_with=[wanted.fingerprint])
    if cell.corpus.fingerprint != wanted.fingerprint:
        raise InputError(
            f"{', '.join(corpus.sources) or 'The cache'} has other tokens here than the job's {wanted.name} "
            f"(fingerprint {cell.corpus.fingerprint[:12]}, not {wanted.fingerprint[:12]})."
        )
    return cell


def find_cells(brief: Brief, copies: Sequence[Sequence[str]], cache_dir: Path | None) -> dict[str, GptCell]:
    """Each cell, from one of the `copies` of the job's corpora or else from the job's own path."""
    cells: dict[str, GptCell] = {}
    # The largest first, so that the smaller caps find their tokens cached.
    for key, wanted in sorted(brief.cells.items(), key=lambda item: -item[1].protocol.stream_token_caps[-1]):
        problems = []
        for corpus in [*(replace(wanted.corpus, sources=tuple(sources)) for sources in copies), wanted.corpus]:
            try:
                cells[key] = _matching(wanted, corpus, cache_dir)
                break
            except InputError as error:
                problems.append(str(error))
        else:
            raise InputError("\n".join([*problems, "Copy the job's corpus here, and give it to `worker` as --corpus."]))
    for sources in copies:
        if all(cell.source.sources != tuple(sources) for cell in cells.values()):
            raise InputError(f"{', '.join(sources)} does not have the tokens of any cell of the job. Check --corpus.")
    return cells
