"""Checking a job on a user's own cells, before it starts."""

from collections.abc import Mapping, Sequence

from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.errors import InputError
from dropout_decay.search.own_cell import OwnCell
from dropout_decay.studies.placement import Placement
from dropout_decay.studies.study import Study

_FOR_THE_GPT = {
    *Protocol.model_fields,
    *Placement.model_fields.keys() - {"output_dir"},
    *("models", "corpus", "holdout_corpus", "use_cached_data", "encoding", "text_column", "keep_order", "tokenizer"),
}


def check_own_cells(groups: Sequence[Sequence[OwnCell]], study: Study, settings: Mapping[str, object]) -> None:
    if not groups[0]:
        raise InputError("Give at least one cell.")
    for cells in groups:
        if not (isinstance(cells, Sequence) and all(isinstance(cell, OwnCell) for cell in cells)):
            raise InputError(f"Cells are a list of OwnCell, not {cells!r:.200}.")
        if len({cell.key for cell in cells}) < len(cells):
            raise InputError("Two of the cells are the same. Remove one.")
    for name in sorted(_FOR_THE_GPT & {name for name, value in settings.items() if value is not None}):
        raise InputError(f"{name} is a setting of the built-in GPT. With your own cells, your function decides it.")
    if study.search.pruner != "none":
        raise InputError("A pruner cannot stop your function between stages. Leave it out.")
