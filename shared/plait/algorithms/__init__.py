"""The built-in algorithms. They use only what a user's algorithm can, and are found likewise."""
