"""When work may start, and where its fragments run: on threads here, or on the workers of a Dask cluster."""
