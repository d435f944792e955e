"""The design of a probe: which examples are held out together, and the shuffled labels of its control."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from dropout_decay.base.errors import InputError
from dropout_decay.data.readers.labelled import Example
from dropout_decay.model.inspection.text import as_trained

N_FOLDS = 5
N_SHUFFLES = 199
FEWEST_PER_CLASS = 5
MOST_CLASSES = 100
IMBALANCED = 2


@dataclass(frozen=True, eq=False)
class Design:
    texts: list[str]
    classes: dict[str, int]
    """The number of examples of each."""
    independent: Tensor
    """For each class, the number of groups that have an example of it."""
    folds: Tensor
    labellings: Tensor
    """[1 + shuffles, examples]: the true classes, and then the control's."""
    notes: list[str]


def _gist(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold()) or text


def _groups(examples: Sequence[Example]) -> list[int]:
    """Examples are joined if they differ only in case, spacing and punctuation, or if the user grouped them."""
    first_with: dict[tuple[str, str], int] = {}
    links = [
        (index, first_with.setdefault(key, index))
        for index, example in enumerate(examples)
        for key in (("gist", _gist(example.text)), ("group", example.group))
        if key[1]
    ]
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(len(examples),) * 2)
    return list(map(int, connected_components(graph, directed=False)[1]))


def _check_classes(independent: Counter[str]) -> None:
    if not 2 <= len(independent) <= MOST_CLASSES:
        some = ", ".join(repr(name[:40]) for name in list(independent)[:5])
        raise InputError(
            f"A probe needs from 2 to {MOST_CLASSES} labels, and the examples have {len(independent)} ({some}). "
            "Give examples with and without the concept, and check --label-column."
        )
    if rare := [f"{name[:40]!r} has {count}" for name, count in independent.items() if count < FEWEST_PER_CLASS]:
        raise InputError(
            f"Each label needs {FEWEST_PER_CLASS} examples that are not copies or of one group, but "
            f"{', '.join(rare[:10])}. Add examples, mend the label's spelling, or remove those rows."
        )


def design(given: Sequence[Example], seed: int) -> Design:
    complete = [replace(of, text=as_trained(of.text)) for of in given if of.text and of.label]
    if not complete:
        raise InputError("No example has both a text and a label. Fill in both columns.")
    # Sorted, so that the order of the rows changes nothing.
    rows = sorted(set(complete), key=lambda of: (of.text, of.label, of.group))
    group_of = {(of.text, of.label): group for of, group in zip(rows, _groups(rows), strict=True)}
    # Alike examples with one label are shuffled as one, or the control would be steadier than the probe.
    unit_of: dict[tuple[int, str], int] = {}
    units = [unit_of.setdefault((group, label), len(unit_of)) for (_, label), group in group_of.items()]
    independent = Counter(label for _, label in unit_of)
    _check_classes(independent)

    classes = dict(sorted(Counter(label for _, label in group_of).items()))
    rng = np.random.default_rng(seed)
    groups = list(group_of.values())
    n_groups = max(groups) + 1
    # The folds ignore the labels, so that true and shuffled ones meet them on equal terms.
    folds = rng.permutation(n_groups)[groups] % N_FOLDS
    labels = np.searchsorted(list(classes), [label for _, label in unit_of])
    labellings = np.stack([labels, *(rng.permutation(labels) for _ in range(N_SHUFFLES))])[:, units]

    texts = [text for text, _ in group_of]
    counts = {
        "Rows left out for lack of a text or a label": len(given) - len(complete),
        "Repeated examples, counted once": len(complete) - len(texts),
        "Texts with more than one label, which no classifier can get right": sum(
            count > 1 for count in Counter(texts).values()
        ),
        "Examples held out together with a near copy or their group": sum(
            size for size in Counter(groups).values() if size > 1
        ),
    }
    notes = [f"{what}: {count:,}." for what, count in counts.items() if count]
    if max(classes.values()) > IMBALANCED * min(classes.values()):
        notes.append(
            f"The labels are uneven: always answering the commonest is right {max(classes.values()) / len(texts):.0%} "
            f"of the time, but has a balanced accuracy of {1 / len(classes):.0%}."
        )
    sizes = torch.tensor([independent[name] for name in classes])
    return Design(texts, classes, sizes, torch.from_numpy(folds), torch.from_numpy(labellings), notes)
