"""Finding a transformer's sites from the way that its tensors flow, whatever its modules are called.

A residual connection is a sum of which one term, the branch, was computed from the other through some weights. The
embedding is whatever enters the first such connection.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

from torch import nn

from dropout_decay.schedules.training.discovery import Holder, is_attention, is_sharded, is_wrapper, may_attend
from dropout_decay.schedules.training.tracing import Node, Trace, trace_forward

_USES_WEIGHTS = re.compile(r"linear|mm|matmul|einsum|conv|attention|attn")
# With one input, these only move or scale its elements, so dropout before them is dropout after them.
_KEEPS_ZEROS = re.compile(
    r"(view|reshape|type|expand)(_as)?|(un)?(squeeze|flatten)|contiguous|clone|transpose|permute|movedim|get(item)?"
    r"|to|float|half|bfloat16|mul|(true)?div"
)


class Place(NamedTuple):
    """Where a site lacks dropout."""

    module: nn.Module
    site: str
    is_input: bool = False


@dataclass
class Structure:
    places: dict[Place, None] = field(default_factory=dict)
    sites: dict[str, str] = field(default_factory=dict)
    """By the names of the model's own holders."""
    embeddings_unseen: list[Place] = field(default_factory=list)
    """Those of `places` whose embedding was made out of sight, where the model may drop it itself."""
    faults: list[tuple[nn.Module, str]] = field(default_factory=list)
    in_blocks: set[nn.Module] = field(default_factory=set)


class _Residual(NamedTuple):
    total: Node
    stream: Node
    branch: Node
    inside: list[Node]

    @property
    def attends(self) -> bool:
        return any(node.is_attention for node in self.inside)


def _unscaled(node: Node) -> list[Node]:
    """The node, and those before it that differ only in layout or scale."""
    chain = [node]
    while len(node.parents) == 1 and _KEEPS_ZEROS.fullmatch(node.op) and _is_as_large(node.parents[0], node):
        chain.append(node := node.parents[0])
    return chain


def _is_as_large(one: Node, other: Node) -> bool:
    return math.prod(one.shape) == math.prod(other.shape)


def _is_sum(node: Node) -> bool:
    return node.op == "add" and len(node.parents) == 2 and _is_as_large(*node.parents)


def _residuals(nodes: list[Node]) -> list[_Residual]:
    found: dict[Node, _Residual] = {}
    for total in filter(_is_sum, nodes):
        for skip, branch in permutations(total.parents):
            stream = _unscaled(skip)[-1]
            # A parallel block adds two branches of one stream, one after the other.
            while not branch.depends_on(stream) and stream in found:
                stream = found[stream].stream
            between = nodes[stream.index + 1 : branch.index + 1]
            inside = [node for node in between if node.depends_on(stream) and branch.depends_on(node)]
            skips_blocks = any(node in found and found[node].attends for node in inside)
            if any(_USES_WEIGHTS.search(node.op) for node in inside) and not skips_blocks:
                found[total] = _Residual(total, stream, branch, inside)
                break
    # Adapters and experts make such sums too, but within a branch.
    nested = {node for residual in found.values() for node in residual.inside}
    return [residual for total, residual in found.items() if total not in nested]


class _Reader:
    def __init__(self, trace: Trace, found: Structure) -> None:
        self._trace, self._found = trace, found

    def read(self, *, has_embedding: bool) -> None:
        residuals = _residuals(self._trace.nodes)
        if not any(residual.attends for residual in residuals):
            return
        for residual in residuals:
            self._read_attention(residual)
            self._found.in_blocks.update(*(node.running for node in (residual.total, *residual.inside)))
            if has_embedding and not any(residual.stream.depends_on(other.total) for other in residuals):
                self._read_embedding(residual)
            self._read_branch(residual, residual.branch)

    def _is_dropped(self, nodes: Sequence[Node], site: str, residual: _Residual) -> bool:
        rates = [node.rate for node in nodes if node.rate and not _USES_WEIGHTS.search(node.op)]
        for rate in rates:
            if isinstance(rate, Holder):
                self._found.sites.setdefault(rate.name, site)
            else:
                self._fault(residual, f"drops its {site} site at a fixed rate of {rate:g}, which no attribute holds")
        return bool(rates)

    def _fault(self, residual: _Residual, text: str) -> None:
        self._found.faults.append((residual.total.running[-1], text))

    def _maker(self, nodes: Sequence[Node], residual: _Residual, most_calls: int) -> nn.Module | None:
        """The last module that made one of them. One that is called more often has other uses too."""
        modules = (module for node in nodes for module in node.output_of if module not in residual.total.running)
        return next((module for module in modules if self._trace.n_calls[module] <= most_calls), None)

    def _read_attention(self, residual: _Residual) -> None:
        lacking, is_dropped = [], False
        for node in residual.inside:
            weights = next((of for parent in node.parents if (of := _unscaled(parent)[-1]).op == "softmax"), None)
            if node.rate and (weights or re.search("attention|attn", node.op)):
                is_dropped = True
                if isinstance(node.rate, Holder):
                    self._found.sites.setdefault(node.rate.name, "attention")
            elif node.op == "scaled_dot_product_attention":
                lacking.append(node)
            elif weights and weights.is_attention and _USES_WEIGHTS.search(node.op):
                lacking.append(weights)
        if not is_dropped:
            self._found.places |= {Place(node.running[-1], "attention"): None for node in lacking}

    def _read_embedding(self, residual: _Residual) -> None:
        earlier = [node for node in self._trace.nodes[residual.stream.index :: -1] if residual.stream.depends_on(node)]
        if self._is_dropped(earlier, "embedding", residual):
            return
        (skip,) = (node for node in residual.total.parents if node is not residual.branch)
        chain = _unscaled(skip)
        takers = (module for node in chain[::-1] for module in node.input_of if module in residual.total.running)
        taker = next((module for module in takers if self._trace.n_calls[module] == 1), None)
        # Blocks that are written out in the model's own `forward` leave only the token embedding to drop.
        maker = self._maker(chain if taker else [of for of in earlier if _is_as_large(of, skip)], residual, 1)
        if not (module := maker or taker):
            self._fault(residual, "gets its embedding from no module")
            return
        self._found.places[place := Place(module, "embedding", is_input=not maker)] = None
        if not self._trace.starts_from_tokens:
            self._found.embeddings_unseen.append(place)

    def _read_branch(self, residual: _Residual, end: Node) -> None:
        chain, most_calls = _unscaled(end), self._trace.n_calls[residual.total.running[-1]]
        if _is_sum(chain[-1]) and not self._maker(chain, residual, most_calls):
            for term in chain[-1].parents:
                self._read_branch(residual, term)
            return
        before = [node for node in reversed(residual.inside) if end.depends_on(node)]
        weighted = [node for node in before if _USES_WEIGHTS.search(node.op)]
        last = [of for of in before if not any(other is not of and other.depends_on(of) for other in weighted)]
        last = [node for node in last if _is_as_large(node, end)]
        if self._is_dropped(last, "residual", residual):
            return
        if module := self._maker(last, residual, most_calls):
            self._found.places[Place(module, "residual")] = None
        else:
            self._fault(residual, "has a residual branch that is no module's output")


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Modules that look like a transformer's block, so that finding no site in one is a failure."""

    def n_weights(of: nn.Module) -> int:
        return len(list(of.parameters()))

    if inner := [block for child in module.children() for block in _blocks(child)]:
        yield from inner
    elif type(module).forward is not nn.Module.forward and not isinstance(module, nn.Sequential):
        attention = [n_weights(part) for part in module.modules() if is_attention(part)]
        is_other = any(isinstance(part, nn.Embedding | nn.RNNBase) for part in module.modules())
        if any(0 < count < n_weights(module) for count in attention) and not is_other:
            yield module


def read_structure(model: nn.Module, holders: Sequence[Holder]) -> Structure:
    """Runs the largest parts of the model that will run."""
    found = Structure()
    errors: dict[nn.Module, Exception] = {}
    optional: set[nn.Module] = set()

    def visit(module: nn.Module, has_embedding: bool, ran: set[nn.Module]) -> None:
        if not may_attend(module):
            return
        if module not in ran and type(module).forward is not nn.Module.forward and not is_wrapper(module):
            if isinstance(trace := trace_forward(module, holders), Trace):
                _Reader(trace, found).read(has_embedding=has_embedding)
                ran = ran | set(trace.n_calls)
                # Such as a vision tower, which text does not pass through.
                optional.update(part for part in module.modules() if part not in ran)
            else:
                errors[module] = trace
        if is_sharded(module):  # its parts cannot run without it
            return
        is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
        for child in module.children():
            if not (is_attention(child) and module in ran):
                visit(child, has_embedding, ran)
            has_embedding &= not (is_stack and may_attend(child))

    visit(model, True, set())
    for block in _blocks(model):
        if block not in found.in_blocks and block not in optional:
            error = errors.get(block) or next(iter(errors.values()), None)
            failed = f"did not run on a made-up input ({type(error).__name__}: {str(error)[:100]})"
            found.faults.append((block, failed if error else "adds no branch to its input"))
    return found
