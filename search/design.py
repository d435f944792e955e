"""Whether a set of cells can tell the formula's coefficients apart."""

from collections.abc import Sequence

import numpy as np

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.formula import Form, term_values
from dropout_decay.schedules.schedule import Stage

SMALLEST_SPREAD = 1.1
# With two corpora, any difference between them would pass for an effect of difficulty.
FEWEST_CORPORA = 3
_SMALLEST_DIFFICULTY_STEP = 0.05


def check_design(cells: Sequence[Sequence[Stage]]) -> None:
    """Within a cell the two terms fall almost in step, so only differences between cells separate them."""

    def varies(values: Sequence[float]) -> bool:
        return max(values) >= SMALLEST_SPREAD * min(values)

    sizes, lengths = [cell[0].params for cell in cells], [cell[0].sampled_tokens for cell in cells]
    cures = [
        *([] if varies(sizes) else ["model size (model)"]),
        *([] if varies(lengths) else ["steps per stage (stage_steps)"]),
    ]
    if not cures and not varies([size / length for size, length in zip(sizes, lengths, strict=True)]):
        cures = ["model size and steps per stage separately, as here they rise in proportion"]
    if all(len(cell) == 1 for cell in cells) and not varies([cell[0].unique_tokens for cell in cells]):
        cures.append("the prefix (stream_token_caps)")
    if cures:
        raise InputError(
            f"These cells cannot identify the formula's coefficients. Vary {' and '.join(cures)} "
            f"between cells, by {SMALLEST_SPREAD - 1:.0%} or more."
        )


def obstacle(form: Form, cells: Sequence[Sequence[Stage]]) -> str | None:
    """Why these cells cannot identify this form, if they cannot."""
    if "difficulty" in form:
        difficulties = [cell[0].difficulty for cell in cells if cell[0].difficulty is not None]
        if len(difficulties) < len(cells):
            return "difficulty needs a value for every cell, in the results' difficulty column"
        if 1 + np.sum(np.diff(np.sort(difficulties)) >= _SMALLEST_DIFFICULTY_STEP) < FEWEST_CORPORA:
            return f"difficulty needs cells on {FEWEST_CORPORA} or more corpora that differ in it"
    values = np.vstack([term_values(form, cell) for cell in cells])
    if np.linalg.matrix_rank(values, rtol=1e-4) < len(form):
        return "their terms move in step in these cells, so add cells or stages that differ"
    return None
