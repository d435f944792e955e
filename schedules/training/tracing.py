"""One forward pass of a user's model on a few made-up tokens, recorded as a graph. It leaves no mark on the model."""

import re
import warnings
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dropout_decay.schedules.training.discovery import Holder, is_attention, is_sharded, n_required_arguments, unwrapped

_SHAPE = (2, 5)
# A buffer larger than this holds quantised weights or a table, which a forward pass does not write to.
_LARGEST_COPIED_BUFFER = 1 << 20
# Their hooks gather shards and move weights, so a forward pass needs them. The user's own must not see this one.
_LIBRARIES = ("torch", "accelerate", "deepspeed", "peft", "transformers")
_TAKES_ONE_TENSORS_VALUES = re.compile(r"to|\w+_as")


@dataclass(eq=False)
class Node:
    """A tensor that depends on the model's input."""

    index: int
    op: str
    parents: list[Node]
    shape: tuple[int, ...]
    running: tuple[nn.Module, ...]
    """When it was made, outermost first."""
    ancestry: int
    """A bit for itself, and one for each node that it depends on."""
    rate: Holder | float | None = None
    """The rate at which its op drops: a holder's, or a number that none holds."""
    is_attention: bool = False
    output_of: list[nn.Module] = field(default_factory=list)
    input_of: list[nn.Module] = field(default_factory=list)

    def depends_on(self, other: Node) -> bool:
        return bool(self.ancestry >> other.index & 1)


class Trace(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], marks: dict[float, Holder]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.n_calls: Counter[nn.Module] = Counter()
        self.starts_from_tokens = not inputs[0].is_floating_point()
        self._marks, self._holders = marks, {id(holder.owner): holder for holder in marks.values()}
        self._running: list[tuple[nn.Module, list[Node]]] = []
        # It holds each tensor, so that no id is used twice.
        self._known: dict[int, tuple[Tensor, Node]] = {}
        for tensor in inputs:
            self._add(tensor, "input", [])

    def _add(self, tensor: Tensor, op: str, parents: list[Node]) -> Node:
        ancestry = 1 << len(self.nodes)
        for parent in parents:
            ancestry |= parent.ancestry
        node = Node(len(self.nodes), op, parents, tuple(tensor.shape), tuple(of for of, _ in self._running), ancestry)
        self.nodes.append(node)
        self._known[id(tensor)] = tensor, node
        return node

    def _nodes_in(self, values: Any) -> list[Node]:
        return list(dict.fromkeys(self._known[id(of)][1] for of in tree_leaves(values) if id(of) in self._known))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        op = re.sub(r"^[ri](?=add|mul|truediv|matmul)", "", name.strip("_"))
        parents = self._nodes_in(args[:1] if _TAKES_ONE_TENSORS_VALUES.fullmatch(op) else (args, kwargs))
        if op == "empty" and self._running:
            # A custom kernel is about to fill it, unseen.
            parents = self._running[-1][1]
        numbers = [of for of in (*args, *kwargs.values()) if type(of) is float]
        rate: Holder | float | None = next((self._marks[of] for of in numbers if of in self._marks), None)
        drops = bool(re.search("dropout|attention|attn", op))
        if rate and drops:
            # So that no mask is drawn.
            args = [0.0 if type(of) is float and of in self._marks else of for of in args]
            kwargs = {key: 0.0 if type(of) is float and of in self._marks else of for key, of in kwargs.items()}
        elif "dropout" in op and any(numbers) and kwargs.get("training", True):
            rate = max(numbers)
        result = func(*args, **kwargs)
        is_in_place = name in ("__setitem__", f"__i{op}__", f"{op}_") or kwargs.get("inplace", False)
        if args and result is args[0] and not is_in_place:
            if not rate:
                return result
            result = result.clone()
        for tensor in tree_leaves(args[0] if name == "__setitem__" else result) if parents else ():
            if isinstance(tensor, Tensor):
                node = self._add(tensor, op, parents)
                is_square = tensor.ndim > 2 and tensor.size(-1) == tensor.size(-2)
                node.rate, node.is_attention = rate, is_square if op == "softmax" else drops and "dropout" not in op
        return result

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.n_calls[module] += 1
        self._running.append((module, self._nodes_in((args, kwargs))))
        for node in self._nodes_in(first_tensor([*args, *kwargs.values()])):
            node.input_of.append(module)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        _, inputs = self._running.pop()
        for node in self._nodes_in(first_tensor(output)):
            holder = self._holders.get(id(module))
            if holder and holder.user is not module and node not in inputs:
                # A dropout module, which may draw its masks in a way of its own.
                node.op, node.rate = "dropout", holder
            node.output_of.insert(0, module)
            node.is_attention |= is_attention(module) and node not in inputs


def first_tensor(values: Any) -> Tensor | None:
    first = values[0] if isinstance(values, tuple | list) and values else values
    return first if isinstance(first, Tensor) else None


def _is_needed(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0] in _LIBRARIES


@contextmanager
def _watched(module: nn.Module, trace: Trace, *, is_of_sharded: bool) -> Iterator[None]:
    """In training mode, with the trace's hooks in place of the user's. Whatever it stores meanwhile is discarded."""
    state = vars(module)
    before = dict(state)
    changes: dict[str, Any] = {"training": not (is_of_sharded and hasattr(module, "running_mean"))}
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        changes[name] = OrderedDict((key, hook) for key, hook in state[name].items() if _is_needed(hook))
    changes["_forward_pre_hooks_with_kwargs"] = OrderedDict(state["_forward_pre_hooks_with_kwargs"])
    if not is_of_sharded:
        changes["_buffers"] = {
            name: of.clone() if of is not None and of.numel() < _LARGEST_COPIED_BUFFER else of
            for name, of in state["_buffers"].items()
        }
    if hasattr(state.get("forward"), "undropped"):  # an earlier scheduler has replaced it
        changes["forward"] = state["forward"].undropped
    state.update(changes)
    module.register_forward_pre_hook(trace.enter, with_kwargs=True)
    module.register_forward_hook(trace.leave)
    try:
        yield
    finally:
        if is_of_sharded:  # its wrappers set themselves up in their first pass
            state.update({name: before[name] for name in changes})
            getattr(module, "reshard", lambda: None)()
        else:
            state.clear()
            state.update(before)


@contextmanager
def _marked(holders: Sequence[Holder]) -> Iterator[dict[float, Holder]]:
    """Each holder gets a rate of its own, by which the trace knows where it acts."""
    marks = {1e-3 + 1e-9 * (number + 0.5): holder for number, holder in enumerate(holders)}
    before = [holder.get() for holder in holders]
    for mark, holder in marks.items():
        holder.set(mark)
    try:
        yield marks | {1 - mark: holder for mark, holder in marks.items()}
    finally:
        for holder, rate in zip(holders, before, strict=True):
            holder.set(rate)


def _inputs(module: nn.Module, weight: Tensor) -> Iterator[list[Tensor]]:
    """Token ids, then vectors as wide as its first weights: one for each argument that it requires."""
    count = max(1, n_required_arguments(unwrapped(module).forward))
    yield [torch.zeros(_SHAPE, dtype=torch.long, device=weight.device) for _ in range(count)]
    dtype = weight.dtype if weight.is_floating_point() else None
    widths = dict.fromkeys(size for of in islice(module.parameters(), 3) for size in reversed(of.shape))
    for width in () if is_sharded(module) else widths:
        yield [torch.ones(*_SHAPE, width, dtype=dtype, device=weight.device) for _ in range(count)]


def trace_forward(module: nn.Module, holders: Sequence[Holder]) -> Trace | Exception:
    """The trace, or else what the module raised on token ids."""
    weights = list(module.parameters())
    if not weights or any(map(nn.parameter.is_lazy, weights)):
        return ValueError("it has no weights yet")
    inner = list(module.modules())
    is_of_sharded, device, errors = any(map(is_sharded, inner)), weights[0].device, []
    has_generator = device.type not in ("cpu", "meta")
    # Flash attention refuses float32, and counts on the trainer's autocast.
    for autocasts in (False, True)[: 1 + (device.type == "cuda")]:
        for inputs in _inputs(module, weights[0]):
            with ExitStack() as stack:
                stack.enter_context(warnings.catch_warnings(action="ignore"))
                stack.enter_context(torch.no_grad())
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                kind = device.type if has_generator else "cuda"
                stack.enter_context(torch.random.fork_rng([device] * has_generator, device_type=kind))
                if autocasts:
                    stack.enter_context(torch.autocast(device.type))
                trace = Trace(inputs, stack.enter_context(_marked(holders)))
                for part in inner:
                    stack.enter_context(_watched(part, trace, is_of_sharded=is_of_sharded))
                try:
                    with trace:
                        module(*inputs)
                except Exception as error:  # a user's module may refuse a made-up input in any way
                    errors.append(error)
                else:
                    return trace
    return errors[0]
