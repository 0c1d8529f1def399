"""All about derivatives: the chain rule, what a call saves, batching, and the `torch.autograd.Function` wrappers."""
