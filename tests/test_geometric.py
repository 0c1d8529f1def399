"""Layers of PyTorch Geometric, unedited, beside eager PyTorch. They need the `dev` extra."""

import pytest
import torch
from torch.testing import assert_close

from .helpers import DEVICE, compiled, randn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

NODES, EDGES = 12, 90


@pytest.fixture
def geometric():
    return pytest.importorskip("torch_geometric.nn")


def edge_index():
    """Without loops, and with a hub."""
    receivers = torch.randint(NODES, (EDGES,), device=DEVICE).masked_fill(
        torch.arange(EDGES, device=DEVICE) % 2 == 0, 3
    )
    return torch.stack([(receivers + torch.randint_like(receivers, 1, NODES)) % NODES, receivers])


@pytest.mark.thorough(sample=1)
@pytest.mark.parametrize(("name", "options"), [("GCN", {}), ("GraphSAGE", {}), ("GAT", {"heads": 2})])
def test_a_network(geometric, launches, name, options):
    model = getattr(geometric, name)(6, 8, num_layers=2, **options).to(DEVICE, torch.float64)
    x, edges = randn(NODES, 6, dtype=torch.float64, grad=True), edge_index()
    results = [run(x, edges) for run in (compiled(model), model)]
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])) for y in results))
    assert any(launch.tiling.kind == "edges" for launch in launches)


@pytest.mark.thorough
def test_schnets_forces_and_their_gradients(geometric, launches):
    def neighbours(positions, batch):
        return edges, (positions[edges[0]] - positions[edges[1]]).norm(dim=-1)

    def outcome(run):
        (forces,) = torch.autograd.grad(run(species, positions).sum(), positions, create_graph=True)
        return forces, torch.autograd.grad(forces.square().sum(), list(model.parameters()), materialize_grads=True)

    model = geometric.SchNet(8, 8, 2, 6, interaction_graph=neighbours).to(DEVICE, torch.float64)
    edges, species = edge_index(), torch.randint(1, 9, (NODES,), device=DEVICE)
    positions = randn(NODES, 3, dtype=torch.float64, grad=True)
    assert_close(outcome(compiled(model)), outcome(model))
    assert any(launch.tiling.kind == "edges" for launch in launches)
