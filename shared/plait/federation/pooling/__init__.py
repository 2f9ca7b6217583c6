"""The one way out of a site, and the pooled statistics that are built on it."""
