"""Whole models: `accelerate` and `explain`."""
