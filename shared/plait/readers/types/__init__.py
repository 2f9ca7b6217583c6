"""What a cell means, and which type a column has."""
