"""A recorded function as a graph of tensors."""
