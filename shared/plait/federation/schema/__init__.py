"""How the parts agree on their columns' names and types, and on the order of their rows."""
