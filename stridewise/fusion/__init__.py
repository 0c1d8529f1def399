"""`fuse`: a Python function of tensors and numbers as one formula."""
