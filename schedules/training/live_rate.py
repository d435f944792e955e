"""A rate that can change at every step of a compiled model.

`torch.compile` specialises on a float rate, and PyTorch's dropout and attention do not compile with a tensor in its
place. A `LiveRate` stands in for the float. While compiling, it turns those calls into ones that read a tensor. At
any other time it hands over the plain float.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _arithmetic(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: LiveRate, other: Any) -> Any:
        number = self.tensor if torch.compiler.is_compiling() else self.value
        return operation(other, number) if reflected else operation(number, other)

    return method


def _comparison(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: LiveRate, other: Any) -> Any:
        # Tests against 0 and 1 only skip work or check bounds. Any rate between them takes a path that suits all.
        is_bound = isinstance(other, int | float) and other in (0, 1)
        return operation(0.5 if torch.compiler.is_compiling() and is_bound else self.value, other)

    return method


class LiveRate:
    def __init__(self, value: float, saved_as: float | None = None) -> None:
        self._saved_as = saved_as
        self.set(value)

    def set(self, value: float) -> None:
        self.value = value
        self.tensor = torch.scalar_tensor(value, dtype=torch.float32, device="cpu")

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __lt__, __le__, __eq__ = _comparison(operator.lt), _comparison(operator.le), _comparison(operator.eq)
    __gt__, __ge__, __ne__ = _comparison(operator.gt), _comparison(operator.ge), _comparison(operator.ne)
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(self.__gt__(0))

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, style: str) -> str:
        return format(self.value, style)

    def __reduce__(self) -> tuple[type, tuple[float]]:
        """Copies, pickles and saved configs get a plain float."""
        return float, (self.value if self._saved_as is None else self._saved_as,)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (torch.compiler.is_compiling() or any(isinstance(of, _Traced) for of in (*args, *kwargs.values()))):
            return _with_floats(function, args, kwargs)
        if function is functional.dropout or function is torch.dropout:
            return _dropout(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if function is functional.multi_head_attention_forward and len(args) > _RATE_POSITION:
            rate = args[_RATE_POSITION].tensor
            return _multi_head_attention(rate, *args[:_RATE_POSITION], *args[_RATE_POSITION + 1 :], **kwargs)
        # Any other use runs between two graphs, which is slower but right.
        return _uncompiled_with_floats(function, args, kwargs)


class _Traced(LiveRate):
    """A rate inside a function that the compiler runs for itself, where only the tensor is known."""

    def __init__(self, tensor: Tensor) -> None:
        self.value, self.tensor, self._saved_as = 0.5, tensor, None


def _with_floats(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def plain(argument: Any) -> Any:
        return argument.value if isinstance(argument, LiveRate) else argument

    return function(*map(plain, args), **{name: plain(argument) for name, argument in kwargs.items()})


_uncompiled_with_floats = torch.compiler.disable(_with_floats)  # type: ignore[no-untyped-call]
_RATE_POSITION = 10  # of `dropout_p`, in `multi_head_attention_forward`


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _multi_head_attention(rate: Tensor, *args: Any, **kwargs: Any) -> Any:
    arguments: Any = (*args[:_RATE_POSITION], _Traced(rate), *args[_RATE_POSITION:])
    # A graph runs with overrides switched off, since the compiler expects to have applied them all.
    with torch._C._EnableTorchFunction():
        return functional.multi_head_attention_forward(*arguments, **kwargs)


def _dropout(input: Tensor, p: LiveRate, training: bool = True, inplace: bool = False, *, train: bool = True) -> Tensor:
    """Takes the arguments of `functional.dropout` or of `torch.dropout`."""
    if not (training and train):
        return input
    kept = torch.rand_like(input, dtype=torch.float32) >= p.tensor
    # Scaled in float32 at least: bf16 would round the factor, and so shift the mean.
    precise = input.to(torch.promote_types(input.dtype, torch.float32))
    dropped = (precise * kept / (1 - p.tensor)).to(input.dtype)
    return input.copy_(dropped) if inplace else dropped


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Written out, since the fused kernels take their rate as a constant."""
    if enable_gqa:
        key, value = (of.repeat_interleave(query.size(-3) // of.size(-3), dim=-3) for of in (key, value))
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if is_causal:
        is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(is_future, -torch.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    # A row that is all padding gives zeros, as it does in PyTorch.
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return _dropout(weights, dropout_p).to(value.dtype) @ value
