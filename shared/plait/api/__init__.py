"""The coordinator's REST interface: its documents, and a client for it."""

DEFAULT_PORT = 8470
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
