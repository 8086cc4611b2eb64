import entmax
import numpy as np
import pytest
import torch
from helpers import SquareRootRegularizer
from scipy import optimize
from torch.fx.experimental.proxy_tensor import make_fx

from sb3_rac.regularizers import Min, Sum, Tsallis, make_regularizer
from sb3_rac.regularizers.inverses import TabulatedInverse

SMOOTH = [
    "shannon",
    "tsallis",
    "tsallis(1.5)",
    "tsallis(q=0.5, k=2)",
    "tsallis(1.01)",
    "exp",
    "exp(q=2, k=0.5)",
    "0.3*cos + exp(q=2)",
]
HARD = [
    "cos",
    "cos(0.3)",
    "tsallis(3)",
    "tsallis(q=8, k=4)",
    "exp(k=3)",
    "min(cos, 3*tsallis)",
    "min(shannon, 4*tsallis(3))",
    "cos + 1e-4*shannon",
]


def scores(*shape, scale=1.0, dtype=torch.float64):
    return torch.randn(*shape, dtype=torch.float64).mul(scale).to(dtype)


def marginal(regularizer, p):
    p = p.clone().requires_grad_()
    return torch.autograd.grad((p * regularizer.phi(p)).sum(), p)[0]


def by_exchange(regularizer, z):
    """Nested bisection on the optimality conditions, sharing nothing with the solver but φ."""

    def probabilities(mu):
        low, high = torch.zeros_like(z), torch.ones_like(z)
        for _ in range(45):
            middle = (low + high) / 2
            grow = z + marginal(regularizer, middle) > mu
            low, high = torch.where(grow, middle, low), torch.where(grow, high, middle)
        return low

    low = z.amax(-1, keepdim=True) + marginal(regularizer, torch.ones(1, dtype=z.dtype)) - 1
    high = z.amax(-1, keepdim=True) + marginal(regularizer, torch.full((1,), 0.5 / z.shape[-1], dtype=z.dtype)) + 1
    for _ in range(60):
        middle = (low + high) / 2
        too_much = probabilities(middle).sum(-1, keepdim=True) > 1
        low, high = torch.where(too_much, middle, low), torch.where(too_much, high, middle)
    most, least = probabilities(low), probabilities(high)
    return least + (most - least) * (1 - least.sum(-1, keepdim=True)) / (most - least).sum(-1, keepdim=True).clamp(min=1e-300)


@pytest.mark.parametrize(
    ("spec", "reference"),
    [
        ("shannon", lambda z: z.softmax(-1)),
        ("2*shannon + tsallis(q=1, k=1)", lambda z: (z / 3).softmax(-1)),
        ("tsallis", entmax.sparsemax),
        ("exp(q=1, k=1)", lambda z: entmax.sparsemax(z / 2)),
        ("tsallis(q=1.5, k=1/1.5)", entmax.entmax15),
        ("tsallis(q=1.2, k=1/1.2)", lambda z: entmax.entmax_bisect(z, 1.2)),
        ("tsallis(q=2.5, k=0.4)", lambda z: entmax.entmax_bisect(z, 2.5)),
        (SquareRootRegularizer(), lambda z: entmax.entmax15(z * 4 / 3)),
    ],
)
@pytest.mark.parametrize("n", [1, 2, 18, 300])
def test_equals_known_maps_with_their_gradients(spec, reference, n):
    z, weights = scores(3, 7, n).requires_grad_(), scores(3, 7, n)
    ours, theirs = make_regularizer(spec).argmax(z), reference(z)
    torch.testing.assert_close(ours, theirs, atol=1e-8, rtol=0)
    assert torch.equal(ours == 0, theirs == 0)
    torch.testing.assert_close(*(torch.autograd.grad(p, z, weights)[0] for p in (ours, theirs)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("spec", SMOOTH + HARD)
def test_meets_the_optimality_conditions(spec):
    regularizer = make_regularizer(spec)
    z = torch.cat([scores(30, 12, scale=scale, dtype=torch.float32) for scale in (0.01, 0.3, 3)])
    exact = by_exchange(regularizer, z.double())
    assert (regularizer.argmax(z.double()) - exact).abs().max() < 1e-5
    assert (regularizer.argmax(z) - exact).abs().max() < 2e-3


@pytest.mark.parametrize("spec", HARD)
def test_recovers_a_planted_solution_at_the_edge_of_the_support(spec):
    regularizer = make_regularizer(spec)
    planted = torch.tensor([[0.6, 0.4 - edge, edge] for edge in (1e-2, 1e-3, 1e-4, 1e-6)], dtype=torch.float64)
    assert (regularizer.argmax(-marginal(regularizer, planted)) - planted).abs().max() < 1e-5


@pytest.mark.parametrize("spec", ["cos", "exp", "tsallis(3)", "min(cos, 3*tsallis)"])
def test_scipy_finds_nothing_better(spec):
    regularizer, z = make_regularizer(spec), scores(5, scale=0.4)

    def loss(p):
        return -(p @ z.numpy() + regularizer.entropy(torch.tensor(p)).item())

    total = optimize.LinearConstraint(np.ones(5), 1, 1)
    found = optimize.minimize(loss, np.full(5, 0.2), bounds=[(0, 1)] * 5, constraints=total, method="SLSQP", tol=1e-13)
    ours = regularizer.argmax(z).numpy()
    assert loss(ours) <= found.fun + 1e-9
    np.testing.assert_allclose(ours, found.x, atol=1e-3)


@pytest.mark.parametrize("spec", SMOOTH + HARD)
def test_gradcheck(spec):
    regularizer = make_regularizer(spec)
    assert torch.autograd.gradcheck(regularizer.argmax, scores(3, 5, scale=0.3).requires_grad_())


@pytest.mark.parametrize("spec", SMOOTH + HARD)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_masks_ties_and_huge_scores(spec, dtype):
    regularizer, huge = make_regularizer(spec), min(1e8, torch.finfo(dtype).max / 2)
    z = torch.tensor(
        [[huge, huge, -huge, 0], [0, 0, 0, 0], [huge, 1, 1, -torch.inf], [-huge] * 4], dtype=dtype, requires_grad=True
    )
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 1], [0, 1, 1, 1], [0, 0, 1, 0]], dtype=torch.bool)
    p = regularizer.argmax(z, mask)
    assert p.dtype == dtype and (p[~mask] == 0).all()
    expected = torch.tensor([[0.5, 0.5, 0, 0], [0.25] * 4, [0, 0.5, 0.5, 0], [0, 0, 1, 0]], dtype=dtype)
    torch.testing.assert_close(p, expected, atol=1e-5, rtol=0)
    ((p * torch.arange(4)).sum() + regularizer.entropy(p).sum()).backward()
    assert z.grad.isfinite().all() and (z.grad[~mask] == 0).all()


@pytest.mark.parametrize("spec", [*SMOOTH, *HARD, "tsallis(100)", SquareRootRegularizer()], ids=str)
def test_static_argmax_meets_the_optimality_conditions(spec):
    regularizer, action_counts = make_regularizer(spec), torch.tensor([1, 4, 18, 64])
    z = torch.stack([scores(4, 4, 64, scale=scale, dtype=torch.float32) for scale in (0, 1e-3, 0.03, 0.3, 3)], dim=1)
    z[:, :, 0, 1::2] = -torch.inf
    # Padding with illegal actions lets one call of the slow reference serve every action count.
    z = z.masked_fill(torch.arange(64) >= action_counts.view(-1, 1, 1, 1), -torch.inf)
    for action_count, padded, expected in zip(action_counts.tolist(), z, by_exchange(regularizer, z.double()), strict=True):
        inputs = padded[..., :action_count]
        probabilities = regularizer.make_static_argmax(action_count, "cpu")(inputs)
        assert (probabilities[inputs.isinf()] == 0).all()
        torch.testing.assert_close(probabilities.sum(-1), torch.ones(5, 4))
        tolerance = 1e-4 if spec in ("shannon", "tsallis", "cos", "exp") and action_count <= 18 else 2e-3
        torch.testing.assert_close(probabilities, expected[..., :action_count].float(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("spec", ["tsallis", "exp", *HARD[:-1]])
def test_static_argmax_resolves_scores_near_the_edge_of_the_support(spec):
    regularizer = make_regularizer(spec)
    planted = torch.tensor([[0.6, 0.4 - 3 * edge, 2 * edge, edge] for edge in (5e-2, 1e-2, 1e-3, 1e-4)], dtype=torch.float64)
    z = -marginal(regularizer, planted).float()
    z = torch.cat([z, torch.full((4, 1), -regularizer.phi(torch.zeros(1)).item() - 1e-5)], dim=1)
    probabilities = regularizer.make_static_argmax(5, "cpu")(z)
    torch.testing.assert_close(probabilities.double(), by_exchange(regularizer, z.double()), atol=2e-3, rtol=0)
    assert (probabilities[:, -1] == 0).all()


@pytest.mark.parametrize("spec", SMOOTH + HARD)
@pytest.mark.parametrize("padding", [0, 60])
def test_static_argmax_handles_huge_scores_and_propagates_nan(spec, padding):
    z = torch.tensor([[1e12, 1e12, -1e12, 0], [-1e12] * 4, [0, -1e12, 1e12, 0], [0, torch.nan, 1, 0]])
    z = torch.nn.functional.pad(z, (0, padding), value=-torch.inf)
    probabilities = make_regularizer(spec).make_static_argmax(4 + padding, "cpu")(z)
    torch.testing.assert_close(probabilities[:3, :4], torch.tensor([[0.5, 0.5, 0, 0], [0.25] * 4, [0, 0, 1, 0]]))
    assert probabilities[3].isnan().all()


@pytest.mark.parametrize(("spec", "action_count"), [("tsallis", 4), ("cos", 4), ("exp", 100), ("cos + 1e-4*shannon", 4)])
def test_static_argmax_traces_with_fake_tensors_without_calling_phi(spec, action_count):
    regularizer = make_regularizer(spec)
    solve = regularizer.make_static_argmax(action_count, "cpu")
    regularizer.phi = None
    graph = make_fx(lambda z: solve(z), tracing_mode="fake", _allow_non_fake_inputs=True)(torch.zeros(3, 2, action_count))
    z = scores(3, 2, action_count, dtype=torch.float32)
    torch.testing.assert_close(graph(z), solve(z))


@pytest.mark.parametrize("spec", ["shannon", "tsallis", "cos", "tsallis(8)"])
def test_unchecked_argmax_reads_no_values_on_other_devices(spec):
    probabilities = make_regularizer(spec).unchecked_argmax(torch.empty(3, 5, device="meta", dtype=torch.float16))
    assert probabilities.is_meta and probabilities.shape == (3, 5) and probabilities.dtype == torch.float16


@pytest.mark.parametrize("spec", [*SMOOTH, *HARD, "tsallis(100)"])
def test_single_rows_meet_the_optimality_conditions(spec):
    regularizer = make_regularizer(spec)
    z = torch.cat([scores(10, 1, 1, 6, scale=scale, dtype=torch.float32) for scale in (0, 0.01, 0.3, 3)])
    mask = torch.tensor([True] * 5 + [False])
    probabilities = torch.stack([regularizer.unchecked_argmax(row, mask) for row in z])
    expected = by_exchange(regularizer, z.double().masked_fill(~mask, -torch.inf))
    torch.testing.assert_close(probabilities, expected.float(), atol=2e-3, rtol=0)
    assert (probabilities[..., -1] == 0).all()
    assert regularizer.unchecked_argmax(torch.tensor([0, torch.nan, 1])).isnan().any()


def test_a_users_regularizer_combines_with_built_in_ones():
    z = scores(4, 6)
    torch.testing.assert_close(
        Sum((2, SquareRootRegularizer()), (1, Tsallis())).argmax(z), make_regularizer("2*tsallis(1.5) + tsallis").argmax(z)
    )
    torch.testing.assert_close(
        Min(SquareRootRegularizer(), Tsallis(3)).argmax(z), make_regularizer("min(tsallis(1.5), tsallis(3))").argmax(z)
    )


@pytest.mark.parametrize("spec", ["shannon", "tsallis", "cos"])
def test_bad_rows_are_refused(spec):
    regularizer = make_regularizer(spec)
    with pytest.raises(ValueError, match="no legal action"):
        regularizer.argmax(torch.zeros(2, 3), torch.tensor([[1, 0, 0], [0, 0, 0]]))
    with pytest.raises(ValueError, match="NaN"):
        regularizer.argmax(torch.tensor([0.0, torch.nan]))
    with pytest.raises(ValueError, match="does not fit"):
        regularizer.argmax(torch.zeros(2, 3), torch.ones(2, 4))


@pytest.mark.parametrize("spec", ["cos", "exp", "cos + 0.01*shannon", "tsallis(0.5) + exp", "min(tsallis, 0.3*shannon)"])
def test_large_batches_take_shortcuts_to_the_same_table_cells(spec):
    inverse = TabulatedInverse(make_regularizer(spec).phi, double=False)
    knots = inverse._table[0]
    marginals = np.concatenate([knots, np.nextafter(knots, -np.inf), np.linspace(knots[0] - 1, 9, 9000), [np.inf]])
    by_search = np.concatenate([inverse(chunk) for chunk in np.array_split(marginals, len(marginals) // 200)], axis=1)
    np.testing.assert_array_equal(inverse(marginals), by_search)
    np.testing.assert_array_equal(inverse(marginals[::7]), [each[::7] for each in by_search])
