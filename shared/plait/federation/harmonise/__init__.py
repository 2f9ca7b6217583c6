"""Renamed, recoded and derived columns, cohorts, and how the sites compare."""
