"""From a graph of tensors to a schedule of kernel calls."""
