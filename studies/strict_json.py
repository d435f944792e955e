"""Reports as strict JSON, in which a loss that is not finite is null."""

from typing import Any

from pydantic import TypeAdapter

FORMAT_VERSION = 1


def to_json(report: object) -> str:
    adapter: TypeAdapter[Any] = TypeAdapter(Any)
    return adapter.dump_json({"format_version": FORMAT_VERSION, **adapter.dump_python(report)}, indent=2).decode()
