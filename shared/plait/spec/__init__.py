"""Plain values that travel between users, the coordinator and workers."""
