"""One module for each family of commands. A function's docstring is its help."""
