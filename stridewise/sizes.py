"""Arithmetic on sizes."""

from math import gcd

__all__ = ["gcd"]
