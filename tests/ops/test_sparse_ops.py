import numpy as np
import plain_aggregation
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from support import array, tensor
from torch.testing import assert_close

import boxwright as bw

nan, inf = np.nan, np.inf


def best_possible(cost):
    """The most pairs that can be made, and the least that so many cost."""
    finite = np.isfinite(cost)
    rows, columns = linear_sum_assignment(np.where(finite, cost, 1e7))
    return finite[rows, columns].sum(), cost[rows, columns][finite[rows, columns]].sum()


@pytest.mark.parametrize("shape", [(1, 1), (5, 5), (3, 9), (40, 7), (33, 34), (0, 3), (3, 0)])
@pytest.mark.parametrize("barred", [0, 0.4, 0.85])
def test_assignment_costs_what_scipys_does(shape, barred, device, rng):
    costs = np.stack([rng.normal(0, 9, shape), rng.integers(-2, 3, shape), np.zeros(shape)])
    costs = np.where(
        rng.random(costs.shape) < barred, rng.choice([nan, inf, -inf], costs.shape), costs
    )
    costs = costs.astype(np.float32).astype(float)
    for cost, queries in zip(costs, array(bw.ops.assign(tensor(costs, device))), strict=True):
        (labels,), (count, total) = np.nonzero(queries >= 0), best_possible(cost)
        assert len(queries) == shape[1] and len(set(queries[labels])) == len(labels) == count
        assert cost[queries[labels], labels].sum() == pytest.approx(total, abs=1e-6)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e30])
def test_costs_that_are_not_finite_are_no_pair(scale, device):
    costs = [
        [[1, 5], [nan, nan], [4, 2]],
        [[1, inf], [2, inf], [3, inf]],
        [[-inf, 3], [1, 9], [7, 8]],
    ]
    assert bw.ops.assign(scale * tensor(costs, device)).tolist() == [[0, 2], [0, -1], [1, 0]]


def test_assignment_takes_arrays_and_half_precision_and_no_problems():
    assert bw.ops.assign([[[2, 1], [1, 2]]]).tolist() == [[1, 0]]
    assert bw.ops.assign(torch.eye(2, dtype=torch.bfloat16, requires_grad=True)[None]).tolist() == [
        [1, 0]
    ]
    assert bw.ops.assign(torch.empty(0, 4, 2)).shape == (0, 2)
    with pytest.raises(bw.InputError, match=r"\(B, queries, labels\)"):
        bw.ops.assign(np.eye(2))


def sampling(rng, channels, groups, shapes, device="cpu", dtype=torch.float32):
    uv = rng.uniform(-0.2, 1.2, (2, 3, 2, 3, 2))
    uv[0, 0, 0] = [0, 0.5], [nan, 0.5], [0.999, 0.001]
    weights = rng.normal(size=(*uv.shape[:4], len(shapes), groups))
    maps = [tensor(rng.normal(size=(2, 3, channels, *shape)), device, dtype) for shape in shapes]
    return [t.requires_grad_() for t in (tensor(uv, device), tensor(weights, device), *maps)]


@pytest.mark.parametrize(
    ("channels", "groups", "shapes", "dtype"),
    [
        (18, 3, [(7, 9), (3, 5), (1, 2)], torch.float32),
        (1, 1, [(2, 3)], torch.float32),
        (64, 8, [(4, 8), (2, 4)], torch.float16),
        (8, 2, [(4, 8), (2, 4)], torch.bfloat16),
    ],
)
def test_aggregation_is_grid_sampling(channels, groups, shapes, dtype, device, rng):
    uv, weights, *maps = inputs = sampling(rng, channels, groups, shapes, device, dtype)
    ours = bw.ops.aggregate(maps, uv, weights)
    plain = plain_aggregation.aggregate([level.float() for level in maps], uv, weights).to(dtype)
    upstream, tolerance = torch.randn_like(ours), {"rtol": 2 * torch.finfo(dtype).eps, "atol": 5e-5}
    assert_close(ours, plain, **tolerance)
    assert_close(
        *(torch.autograd.grad(out, inputs, upstream) for out in (ours, plain)), **tolerance
    )


def test_aggregation_names_a_wrong_shape(rng):
    uv, weights, *maps = sampling(rng, 8, 2, [(4, 8), (2, 4)])
    for arguments, message in [
        ((maps[:1], uv, weights), "weights must have shape"),
        ((maps, uv[:, :, :, :2], weights), r"uv must have shape \(2, Q, P, 3, 2\)"),
        (([maps[0], maps[1][:, :, :4]], uv, weights), "the same B, cameras and C"),
    ]:
        with pytest.raises(bw.InputError, match=message):
            bw.ops.aggregate(*arguments)
    assert bw.ops.aggregate(maps, uv[:, :0], weights[:, :0]).shape == (2, 0, 8)


@pytest.mark.parametrize("where", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_aggregation_reads_past_two_billion_elements(where, monkeypatch):
    if where == "interpreter" and torch.cuda.is_available():
        pytest.skip("the interpreter is used where there is no GPU")
    pytest.importorskip("triton")
    monkeypatch.setattr(bw.ops.dispatch, "uses_triton", bw.ops.dispatch.is_tensor)
    shape, device = (3, 1, 2048 * 2048, 256), "cuda" if where == "cuda" else "cpu"
    values = torch.empty(shape, dtype=torch.float16, device=device)  # only a few pages are touched
    values[:, 0, -1] = tensor([[1], [2], [3]], device)
    values[:, 0, [-2, -2049, -2050]] = 0
    uv, weights = torch.full((3, 1, 1, 1, 2), 1 - 0.5 / 2048), torch.ones(3, 1, 1, 1, 1, 8)
    out = bw.ops.aggregate(
        bw.ops.Pyramid(values, ((2048, 2048),)), uv.to(device), weights.to(device)
    )
    assert out[:, 0, -1].tolist() == [1, 2, 3]
