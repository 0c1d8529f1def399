"""What earlier releases stored still loads. Each file was written by the commit in its name, with its own results."""

import pytest
import torch
from torch.testing import assert_close

from .helpers import DEVICE, ROOT


@pytest.mark.parametrize("release", ["87439c8", "77dabdb"])
def test_pickled_modules_and_fused_functions(launches, release):
    stored = torch.load(ROOT / f"tests/data/pickles_{release}.pt", map_location=DEVICE, weights_only=False)
    for function, result in stored["objects"].values():
        launches.clear()
        assert_close(function(stored["input"]), result)
        assert launches
