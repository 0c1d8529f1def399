"""Runnable examples: `python -m examples.NAME` from a checkout."""
