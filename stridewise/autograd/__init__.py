"""Run calls on a backend, and record them for autograd and `torch.func`."""
