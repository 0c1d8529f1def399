"""The public functions: they check arguments, name a formula and choose how it runs."""
