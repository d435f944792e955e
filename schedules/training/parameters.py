"""Counting a model's parameters as a formula does."""

from torch import nn

from dropout_decay.schedules.errors import InputError


def count_params(model: nn.Module) -> int:
    """Those that train, since only they can memorise. Tied weights count once, and sharded ones in full."""
    sizes: dict[int, int] = {}
    for module in model.modules():
        # FSDP's wrapper class flattens its weights, and shows each rank only a slice. `fully_shard` shows full sizes.
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is not None:
            originals = flat._params or [flat] * len(flat._numels)
            sizes[id(flat)] = sum(size for size, of in zip(flat._numels, originals, strict=True) if of.requires_grad)
    for weight in model.parameters():
        if nn.parameter.is_lazy(weight):
            raise InputError("The model has lazy parameters, which have no size yet. Run it once, or pass params.")
        if weight.requires_grad and not getattr(weight, "_fsdp_flattened", False):
            # DeepSpeed's ZeRO-3 empties each weight and notes its size.
            sizes[id(weight)] = getattr(weight, "ds_numel", weight.numel())
    if not (total := sum(sizes.values())):
        raise InputError("The model has no parameters that train, so a formula has none to count. Pass params.")
    return total
