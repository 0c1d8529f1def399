"""Benchmarks of stridewise beside its peers. They are part of the checkout, not of the package."""
