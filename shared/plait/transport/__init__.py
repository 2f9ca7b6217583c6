"""Messages (frames) on Redis streams: their format, their keys, and reading and writing them."""
