"""From a table's rows to the matrix of numbers that a model is fitted on."""
