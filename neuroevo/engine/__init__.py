"""The driver's ask/tell loop, and the executors that run its jobs in process or on a Dask cluster."""
