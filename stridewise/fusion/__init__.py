"""From a Python call to calls of formulas: recording, lowering, and running the result."""
