"""A job's life as a pure function: (state, event, now) -> (state, commands)."""
