"""Formulas and expressions: parsed against an allow-list, and evaluated over whole columns."""
