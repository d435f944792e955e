"""The base of every validated, immutable set of settings."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, create_model

from dropout_decay.base.errors import InputError, suggestion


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

    def stable_fields(self, always: Collection[str], exclude: Collection[str] = ()) -> dict[str, Any]:
        """The fields that stored results are filed under.

        `always` are those of the first release. A later one counts only away from its default, so that adding it
        orphans nothing.
        """
        changed = self.model_dump(mode="json", exclude_defaults=True)
        fields = self.model_dump(mode="json", exclude=set(exclude))
        return {name: value for name, value in fields.items() if name in always or name in changed}

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)


def checked_table(given: Any, types: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are given, in the order of `types`, for keys that are known only at run time."""
    if not isinstance(given, Mapping):
        raise ValueError(f"should be a table, not {given!r}.")
    fields: dict[str, Any] = {name: (kind | None, None) for name, kind in types.items()}
    checked = create_model("Table", __base__=Record, **fields)(**given) if given else ()
    return {name: value for name, value in checked if value is not None}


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
