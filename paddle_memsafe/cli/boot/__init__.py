"""`paddle-memsafe run` puts this folder on the script's `PYTHONPATH`."""
