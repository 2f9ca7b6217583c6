"""Arithmetic on a matrix whose pieces stay at their sites."""
