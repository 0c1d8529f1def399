"""Capture: record the torch calls of a Python function, and remember what they became."""
