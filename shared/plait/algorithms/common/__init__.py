"""Code that several built-in algorithms share."""
