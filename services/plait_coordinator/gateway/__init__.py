"""The hub's end of the tunnel. It runs inside the coordinator, or alone as `plait gateway`."""
