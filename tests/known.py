"""The names of the torch functions that `fuse` knows, from its own tables."""

import torch
from torch.nn import functional

from stridewise.tensors.torch_ops import arguments, indexing, rearranging, rewrites, spellings, views

ALIASES = {alias for names in arguments._ALIASES.values() for alias in names.split()}
LOOKUPS = {function.__name__.strip("_") for function in (*indexing.INDEXING, *rearranging.REORDERING)}
RANDOM = {function.__name__.removesuffix("_") for function in rewrites.DRAWS}


def public(names):
    """As PyTorch spells them. The rest are only steps of other operations."""
    names = {name.replace("linalg_", "linalg.").replace("log_sigmoid", "logsigmoid") for name in names}
    owners = (torch, functional, torch.Tensor)
    return {x for x in names if "." in x or any(hasattr(owner, x + end) for owner in owners for end in ("", "_"))}


COMPUTING = public({*arguments.OF_VALUES, *spellings._LAYERS})
KNOWN = (COMPUTING | RANDOM | public({*spellings._OF_SHAPES, *views.VIEWS, *LOOKUPS, "copy"})) - ALIASES
