"""The worker: dials out to the coordinator and runs tasks on its site's data."""
