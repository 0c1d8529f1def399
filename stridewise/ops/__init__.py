"""The public functions. Each checks its arguments, and runs a plain function of tensors."""
