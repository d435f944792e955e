"""The base of every validated, immutable set of settings."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from dropout_decay.schedules.errors import InputError, suggestion


def _not_a_truth_value(given: object) -> object:
    if isinstance(given, bool):
        raise ValueError(f"should be a number, not {given}.")
    return given


Whole = Annotated[int, BeforeValidator(_not_a_truth_value)]


class Record(BaseModel):
    """Checks its fields at once, and raises `InputError` naming each one that is wrong."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(_explain(error, list(type(self).model_fields))) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)


def _explain(error: ValidationError, known_keys: list[str]) -> str:
    problems = []
    for problem in error.errors():
        place = " ".join(f"#{part + 1}" if isinstance(part, int) else part for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            problems.append(f"unknown key {place!r}. {suggestion(place, known_keys)}")
        elif problem["type"] == "missing":
            problems.append(f"{place} is missing.")
        elif problem["type"] == "value_error":
            cause = problem["ctx"]["error"]
            problems.append(f"{place}: {cause}" if place else str(cause))
        else:
            rule = problem["msg"].removeprefix("Input ")
            problems.append(f"{place}: {rule}, not {problem['input']!r}.")
    return "\n".join(problems)
