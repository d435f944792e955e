"""Dropout that the scheduler adds to a model. It holds no weights, and does nothing in evaluation."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dropout_decay.schedules.training.discovery import Holder, is_recomputing, named_modules
from dropout_decay.schedules.training.tracing import first_tensor

# Of one site's forward passes that may await their backward passes.
_MOST_PENDING = 256
_RATE_POSITION = 4  # of `dropout_p`, in `scaled_dot_product_attention`


@dataclass
class Clock:
    step: int = 0


class _PairedMasks:
    """A mask depends on torch's seed, the step, the site and its calls in that step, and never on the rate or history.

    So under one seed, whatever is dropped at a rate is also dropped at every higher one.
    """

    def __init__(self, name: str, clock: Clock) -> None:
        self._site, self._clock = zlib.crc32(name.encode()), clock
        self._step, self._n_calls = 0, 0
        self._drawn: dict[int, tuple[int, int]] = {}

    def _seed(self, kind: str) -> int:
        # Gradient checkpointing rewinds torch's generator to repeat a call, so a draw from that names the call.
        call, step = int(torch.randint(1 << 62, (), device="cpu")), self._clock.step
        if call not in self._drawn or (self._drawn[call][0] != step and not is_recomputing()):
            self._step, self._n_calls = step, self._n_calls + 1 if step == self._step else 1
            seed = torch.cuda.initial_seed() if kind == "cuda" else torch.initial_seed()
            self._drawn[call] = step, hash((seed, self._site, step, self._n_calls))
            if len(self._drawn) > _MOST_PENDING:
                del self._drawn[next(iter(self._drawn))]
        return self._drawn[call][1]

    def drop(self, values: Tensor, rate: Any) -> Tensor:
        kind = values.device.type
        if torch.compiler.is_compiling() or kind not in ("cpu", "cuda", "mps"):
            return functional.dropout(values, rate)
        if not (rate := float(rate)) or (kind == "cuda" and torch.cuda.is_current_stream_capturing()):
            return functional.dropout(values, rate)
        generator = torch.Generator(values.device).manual_seed(self._seed(kind))
        if values.dtype == torch.float32 and kind == "cpu":  # where a product with booleans is slow
            return values * values.new_empty(values.shape).bernoulli_(1 - rate, generator=generator).div_(1 - rate)
        kept = values.new_empty(values.shape, dtype=torch.bool).bernoulli_(1 - rate, generator=generator)
        return (values * kept).mul_(1 / (1 - rate))


class AddedDropout:
    """A hook that drops a module's output, or its input."""

    def __init__(self, name: str, module: nn.Module, clock: Clock, *, is_input: bool) -> None:
        self.p, self.is_input = 0.0, is_input
        self._name = f"{name}.added_{'input_' * is_input}dropout".lstrip(".")
        self._module, self._masks = module, _PairedMasks(self._name, clock)

    @property
    def holder(self) -> Holder:
        return Holder(self._name, self, "p", self._module)

    def attach(self) -> None:
        for earlier in added_to(self._module):
            if isinstance(earlier, AddedDropout) and earlier.is_input == self.is_input:
                earlier.detach()
        # First, so that the user's hooks see what the model goes on with.
        if self.is_input:
            self._handle = self._module.register_forward_pre_hook(self, prepend=True, with_kwargs=True)
        else:
            self._handle = self._module.register_forward_hook(self, prepend=True)

    def detach(self) -> None:
        self._handle.remove()

    def __call__(self, module: nn.Module, args: tuple[Any, ...], given: Any) -> Any:
        if not module.training:
            return None
        if not self.is_input:
            return self._drop_first(given)
        if args:
            return self._drop_first(args), given
        return args, dict(zip(given, self._drop_first(tuple(given.values())), strict=True))

    def _drop_first(self, values: Any) -> Any:
        tensor = first_tensor(values)
        assert tensor is not None, f"{self._name} has no tensor to drop."
        dropped = self._masks.drop(tensor, self.p)
        if values is tensor:
            return dropped
        return getattr(type(values), "_make", type(values))([dropped, *values[1:]])


class AddedAttentionDropout:
    """Stands in for the `forward` of a module that gives its attention no rate, since no hook can reach the weights."""

    def __init__(self, name: str, module: nn.Module, clock: Clock) -> None:
        self.p, self._name = 0.0, f"{name}.added_attention_dropout".lstrip(".")
        self._module, self.masks = module, _PairedMasks(self._name, clock)

    @property
    def holder(self) -> Holder:
        return Holder(self._name, self, "p", self._module)

    def attach(self) -> None:
        if isinstance(earlier := vars(self._module).get("forward"), AddedAttentionDropout):
            earlier.detach()
        self.replaced = vars(self._module).get("forward")
        vars(self._module)["forward"] = self

    def detach(self) -> None:
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            vars(self._module).update({"forward": self.replaced} if self.replaced else {})
        self.p = 0.0

    def undropped(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced:
            return self.replaced(*args, **kwargs)
        return type(self._module).forward(self._module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._module.training and self.p > 0):
            return self.undropped(*args, **kwargs)
        with _DroppingAttention(self):
            return self.undropped(*args, **kwargs)


class _DroppingAttention(TorchFunctionMode):
    def __init__(self, dropout: AddedAttentionDropout) -> None:
        super().__init__()
        self._dropout = dropout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rate = kwargs or {}, self._dropout.p
        if func is functional.scaled_dot_product_attention:
            if len(args) > _RATE_POSITION:
                args = (*args[:_RATE_POSITION], rate, *args[_RATE_POSITION + 1 :])
                return func(*args, **kwargs)
            return func(*args, **{**kwargs, "dropout_p": rate})
        # The compiler cannot follow that method from here.
        result = (torch.unflatten if func is Tensor.unflatten else func)(*args, **kwargs)
        is_softmax = func is functional.softmax or func is torch.softmax or func is Tensor.softmax
        return self._dropout.masks.drop(result, rate) if is_softmax and result.ndim > 2 else result


def added_to(module: nn.Module) -> list[AddedDropout | AddedAttentionDropout]:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values(), vars(module).get("forward"))
    return [hook for hook in hooks if isinstance(hook, AddedDropout | AddedAttentionDropout)]


class AdapterDropout(nn.Dropout):
    """Takes the place of the identity that PEFT gives an adapter whose `lora_dropout` is 0."""

    def __init__(self, name: str, adapters: nn.ModuleDict, adapter: str, clock: Clock) -> None:
        super().__init__(0.0)
        self._name, self._masks = name, _PairedMasks(name, clock)
        earlier = adapters[adapter]
        identity = earlier._place[2] if isinstance(earlier, AdapterDropout) else earlier
        # In a tuple, so that they are not taken for children.
        self._place: tuple[nn.ModuleDict, str, nn.Module] = adapters, adapter, identity

    @property
    def holder(self) -> Holder:
        return Holder(self._name, self, "p", self._place[0])

    def attach(self) -> None:
        adapters, adapter, _ = self._place
        adapters[adapter] = self.train(adapters[adapter].training)

    def detach(self) -> None:
        adapters, adapter, identity = self._place
        if adapters[adapter] is self:
            adapters[adapter] = identity.train(self.training)

    def forward(self, input: Tensor) -> Tensor:
        return self._masks.drop(input, self.p) if self.training else input


def adapter_dropouts(model: nn.Module, clock: Clock) -> list[AdapterDropout]:
    return [
        AdapterDropout(f"{name}.{adapter}", module, adapter, clock)
        for name, module in named_modules(model)
        if isinstance(module, nn.ModuleDict) and name.endswith(("lora_dropout", "vera_dropout"))
        for adapter, dropout in module.items()
        if isinstance(dropout, nn.Identity | AdapterDropout)
    ]
