"""The `torch.compile` backend: it takes Dynamo's graph, and replaces each region of known operations by a call."""
