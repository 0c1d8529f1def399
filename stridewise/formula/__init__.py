"""Formulas, calls and windows as data, with their primitives, dtypes and evaluation in torch operations."""
