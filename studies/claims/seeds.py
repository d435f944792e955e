"""Seeds that are fresh for a claim, and the record of the claims that have been looked at.

A look is kept in the output folder, and passes from there into any formula that is fitted on the folder. It is also
kept in the cache folder, under each cell that the candidate was fitted on, so that a refit finds it from any folder.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dropout_decay.base.files import content_hash, write_text
from dropout_decay.data.corpus import cache_folder
from dropout_decay.model.protocol import unused_seeds
from dropout_decay.schedules.formula.frozen import Look, Provenance
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import LookRow
from dropout_decay.studies.config.study import HoldoutSettings

_FIRST_SPARE_SEED = 2001


@dataclass(frozen=True)
class ClaimSeeds:
    selection: list[int]
    claim: list[int]
    looks: list[int]
    """The numbers of claim seeds after which a verdict is reached."""
    least_gain: float
    attempts: dict[tuple[str, str], int]
    """By the keys of a candidate and a cell: 1, unless other seeds have been tried on that corpus."""
    spent: list[int]
    notes: list[str]


def _cache_folders(provenance: Provenance, cache_dir: Path | None) -> list[Path]:
    cells = ([of.corpus_fingerprint or of.name, [vars(stage) for stage in of.stages]] for of in provenance.cells)
    return [cache_folder(cache_dir) / "looks" / "v1" / content_hash(cell)[:24] for cell in cells]


def _cached_looks(folders: Iterable[Path]) -> Iterator[Look]:
    for path in {path.name: path for folder in folders for path in folder.glob("[!.]*.json")}.values():
        with suppress(OSError, ValueError):
            yield Look.model_validate_json(path.read_bytes())


def _is_at(look: Look, cell: Cell) -> bool:
    corpus = cell.corpus_record
    return look.corpus == corpus.name or (look.identity is not None and look.identity == corpus.identity)


def _attempt(key: str, seeds: Sequence[int], looks: Collection[Look]) -> int:
    own = [look.attempt for look in looks if look.candidate == key and list(look.seeds) == seeds]
    return min(own, default=1 + len({look.seeds for look in looks} - {tuple(seeds)}))


def choose_seeds(
    ledger: Ledger,
    candidates: dict[str, Provenance],
    cells: Sequence[Cell],
    settings: HoldoutSettings,
    cache_dir: Path | None,
) -> ClaimSeeds:
    """`candidates` are by their keys. The look is recorded before anything trains, so a resumed job finds it."""
    in_folder, folders = [row.look for row in ledger.all(LookRow)], {}
    chosen_on = ledger.seeds_chosen_on({cell.corpus_record.name for cell in cells})
    spent, seen = set(settings.spent_seeds), {}
    for key, provenance in candidates.items():
        folders[key] = _cache_folders(provenance, cache_dir)
        looks = {*in_folder, *provenance.looks, *_cached_looks(folders[key])}
        for cell in cells:
            seen[key, cell] = here = [look for look in looks if _is_at(look, cell)]
            own = {seed for look in here if look.candidate == key for seed in look.seeds}
            spent |= chosen_on.union(*(look.seeds for look in here)) - own

    asked, fitted = settings.claim_seeds, {seed for of in candidates.values() for at in of.cells for seed in at.seeds}
    selection = unused_seeds(settings.selection_seeds, _FIRST_SPARE_SEED, {*fitted, *asked})
    spent -= {*selection, *fitted}
    spares = iter(unused_seeds(len(asked), _FIRST_SPARE_SEED, {*fitted, *asked, *spent, *selection}))
    claim = [next(spares) if seed in fitted | spent else seed for seed in asked]
    notes = [
        f"{reason} {_listed(old for old, _ in swaps)}, so the claim uses {_listed(new for _, new in swaps)} instead."
        for reason, taken in (("The candidate was fitted on", fitted), ("Earlier results were seen on", spent))
        if (swaps := [pair for pair in zip(asked, claim, strict=True) if pair[0] in taken])
    ]

    attempts = {}
    for (key, cell), here in seen.items():
        attempts[key, cell.key] = attempt = _attempt(key, claim, here)
        corpus = cell.corpus_record
        look = Look(candidate=key, corpus=corpus.name, identity=corpus.identity, seeds=tuple(claim), attempt=attempt)
        ledger.add(row := LookRow.of(look))
        with suppress(OSError):
            for path in (folder / f"{row.id}.json" for folder in folders[key]):
                if not path.exists():
                    write_text(path, look.model_dump_json())
    avoided = sorted(spent) if spent & set(asked) else []
    return ClaimSeeds(selection, claim, settings.looks, settings.least_gain, attempts, avoided, notes)


def _listed(seeds: Iterable[int]) -> str:
    texts = list(map(str, seeds))
    return f"seed{'s' * (len(texts) > 1)} {', '.join(texts)}"
