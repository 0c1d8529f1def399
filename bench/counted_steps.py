"""Whole training steps at full size on the simulated GPU, where every implementation is counted by one rule."""

import gc
import importlib.util
import os
import re
import runpy
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from .inductor import without_autotuning
from .models import BACKEND, TrainingStep
from .networks import LIGER, NETWORKS
from .rows import COMPILED
from .timing import peak_bytes
from .workers import Job, Record

CAN_SIMULATE = torch.__version__.startswith("2.13.") and not torch.backends.cuda.is_built()
_PRODUCTS = re.compile(r"mm_?$|convolution|attention")


def simulated_environment() -> dict[str, str]:
    # By its path, since the package cannot be imported once torch is.
    children = runpy.run_path(str(Path(__file__).parent.parent / "simulator/simcuda/children.py"))
    return dict(children["child_environment"](os.environ), CUDA_VISIBLE_DEVICES="0", TRITON_INTERPRET="0")


def counted_steps(models: Sequence[str], tiny: bool) -> list[Job]:
    models = [name for name in models if NETWORKS[name].is_countable]
    ligers = [name for name in models if LIGER in NETWORKS[name].peers and importlib.util.find_spec("liger_kernel")]
    ways = {"eager": models, BACKEND: models, COMPILED: models, LIGER: ligers}
    return [CountedStep(name, way, "cuda", tiny) for way, names in ways.items() for name in names]


class CountedStep(TrainingStep):
    """It allocates and launches as usual, but computes nothing large."""

    @property
    def is_isolated(self) -> bool:  # type: ignore[override]
        return self.implementation == LIGER

    def prepare(self) -> None:
        import ptxsim
        import simcuda

        torch.compiler.reset()
        with self.caches, simcuda.dry(), without_autotuning():
            step = self._step()
            step()
            step()  # an optimizer makes its state in the first, and compiles again
            # The backward's thread may still hold the last step's gradients, until it takes another task.
            torch.ones((), device="cuda", requires_grad=True).neg().backward()
            gc.collect()
            torch.ops.simcuda.take_bytes()
            operators = simcuda.state.operators
            with ptxsim.record() as launches:
                peak = peak_bytes(step)
        moved = Counter(torch.ops.simcuda.take_bytes(), kernels=sum(x.read + x.written for x in launches))
        products = sum(moved.pop(name) for name in list(moved) if _PRODUCTS.search(name))
        self.found = {"product_bytes": products, "other_bytes": moved.total(), "largest": dict(moved.most_common(5))}
        self.found |= {"peak_bytes": peak, "launches": simcuda.state.operators - operators + len(launches)}

    def measure(self) -> list[Record]:
        return [{"kind": "counted step", "model": self.model, "implementation": self.implementation, **self.found}]
