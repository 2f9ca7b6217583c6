"""The `plait` command and the local cluster."""
