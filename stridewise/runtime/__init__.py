"""Schedules, and the executor that runs them."""
