"""Whole models: `compile`, `accelerate` and `explain`."""
