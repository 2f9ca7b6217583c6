"""The coordinator's REST interface: its documents, and a client for it."""
