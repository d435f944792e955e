"""Whether a set of cells can tell the formula's coefficients apart."""

from collections.abc import Sequence

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.schedule import Stage

SMALLEST_SPREAD = 1.1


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
