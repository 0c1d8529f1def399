"""Print the shared memory that kernels take on a target: `python -m tests.fit_offline TARGET LIMIT`."""

import json
import sys
from unittest import mock

import torch
from torch.nn import functional
from triton import OutOfResources

import stridewise as sw
from stridewise.kernels.compiler import compile_launch
from stridewise.kernels.fitting import fitted_plan
from stridewise.models import explanation
from stridewise.runtime import traffic

from .compile_offline import TARGETS


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


CALLS = [
    (
        sw.fuse(lambda x, *affine: functional.silu(functional.group_norm(x, 32, *affine))),
        [meta(16, 32, 32, 640).permute(0, 3, 1, 2), meta(640), meta(640)],
    ),
    (lambda x, *affine: sw.layer_norm(x, (8192,), *affine), [meta(4096, 8192), meta(8192), meta(8192)]),
    (lambda x: sw.softmax(x, 0), [meta(1024, 4096, dtype=torch.float64)]),
    (sw.mul, [meta(2048, 2048, dtype=torch.float64), meta(2048, 2048, dtype=torch.float64).T]),
]


def main(target, limit):
    sizes = {"refused": [], "planned": []}

    def load(launch):
        if (shared := compile_launch(launch, target).metadata.shared) > limit:
            sizes["refused"].append(shared)
            raise OutOfResources(shared, limit, "shared memory")

    with mock.patch.object(traffic, "plan", lambda *given: fitted_plan(*given, load)[0]):
        for function, inputs in CALLS:
            for call in explanation.planned_calls(function, inputs, {}):
                launches = call.forward.launches + call.backward.launches
                sizes["planned"] += [compile_launch(launch, target).metadata.shared for launch in launches]
    print(json.dumps(sizes))


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]], int(sys.argv[2]))
