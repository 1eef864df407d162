"""INSERT INTO an Iceberg table."""

from shoal.catalog.values import Receipt
from shoal.editlog.errors import InputError, NotSupportedError
from shoal.ingest.constraints import ConstraintChecker
from shoal.ingest.pipeline import Pipeline
from shoal.lake.lakes import split_name
from shoal.lake.table import as_table
from shoal.sql.context import Context
from shoal.sql.dml.insert import source_rows
from shoal.sql.parser.ast import Insert
from shoal.sql.query_rows import decodings
from shoal.storage.partitions.router import Router


def insert(context: Context, statement: Insert, name: str) -> Receipt:
    """The receipt has the id of the table's new snapshot."""
    home, zone = context.engine.home, context.variables.zone
    home.require_writable()
    clauses = {"OVERWRITE": statement.is_overwrite, "WITH LABEL": statement.label, "PARTITION": statement.partitions}
    if refused := [clause for clause, is_there in clauses.items() if is_there]:
        raise NotSupportedError(f"INSERT with {refused[0]} is not supported for a lake table. Use a plain INSERT INTO.")
    if context.open_transaction is not None:
        raise InputError(f"A transaction cannot write {name}, which has commits of its own. Say COMMIT first.")
    catalog, database, own_name = split_name(name)
    with context.lakes.catalog(catalog, name) as own:
        from shoal.lake.writing import IcebergWriter

        writer, snapshot = IcebergWriter(own, database, own_name), home.snapshot()
        table = as_table(name, writer.columns)
        policy = context.variables.insert_policy._replace(is_by_name=False, max_bad_ratio=None)
        pipeline = Pipeline(Router(table, snapshot), ConstraintChecker(table.schema, home.now_ms(), int, zone), policy)
        with writer.committing(), source_rows(context, snapshot, table, statement) as (columns, batches):
            snapshot_id = writer.append(pipeline.run(decodings(columns, batches)), zone)
            context.job.check()
    return Receipt(f"snapshot-{snapshot_id}", snapshot_id, pipeline.tally.loaded, home.now_ms())
