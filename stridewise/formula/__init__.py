"""Scalar expressions as data: their primitives, types, derivatives and eager evaluation."""
