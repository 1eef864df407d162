"""Finds a table's column by the name that a statement gives it."""

from shoal.catalog.schema import Column, Schema
from shoal.types.identifiers import require_column


def find(schema: Schema, name: str) -> Column:
    by_name = {column.name: column for column in schema.visible_columns}
    return by_name[require_column(name, list(by_name), "the table")]
