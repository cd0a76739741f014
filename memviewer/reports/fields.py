"""The keys of a JSON object that are a record's fields as they are."""

from typing import Any


def fields(record: object, names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names.split()}
