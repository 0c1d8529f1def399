"""Python imports this as it starts, if this folder is on its path. As with a real GPU, a process may opt out."""

import os

if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    import simcuda  # noqa: F401
