"""Running fragments on the workers of a Dask cluster."""
