"""Make the backend's name known in a bare checkout, which has no entry point.

Importing Dynamo takes seconds and imports Triton, so we wait until someone else does.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, EntryPoint
from typing import Any

from ..torch_internals import DYNAMO_REGISTRY, add_dynamo_backend

_BACKEND = EntryPoint("stridewise", f"{__package__}.entry:compile_graph", "torch_dynamo_backends")


class _WhenDynamoIsImported:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != DYNAMO_REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_add(registry: Any) -> None:
            load(registry)
            add_dynamo_backend(registry, _BACKEND)

        spec.loader.exec_module = load_and_add
        return spec  # type: ignore[no-any-return]


def register() -> None:
    if DYNAMO_REGISTRY in sys.modules:  # it looks for entry points only once
        add_dynamo_backend(sys.modules[DYNAMO_REGISTRY], _BACKEND)
    elif not any(_BACKEND in package.entry_points for package in Distribution.discover(name="stridewise")):
        sys.meta_path.insert(0, _WhenDynamoIsImported())
