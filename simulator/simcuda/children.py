"""Giving the simulated devices to other Python processes."""

import os
from collections.abc import Mapping
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def child_environment(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """A copy in which Python imports simcuda as it starts, as does any Python that it starts in turn."""
    folders = [str(_PACKAGE / "startup"), str(_PACKAGE.parent), environment.get("PYTHONPATH")]
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
