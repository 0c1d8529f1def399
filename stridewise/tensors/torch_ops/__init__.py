"""PyTorch's operations on the tensors of a graph, with a file for each family. `spellings.py` finds them by name."""
