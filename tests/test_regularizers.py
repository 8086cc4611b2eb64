import math
import random

import pytest
import torch
from helpers import FAMILIES, SquareRootRegularizer

from sb3_rac.regularizers import Regularizer, Tsallis, make_regularizer
from sb3_rac.regularizers.assumptions import check_assumptions
from sb3_rac.regularizers.cells import CellBonus

X = torch.linspace(0.01, 1, 50, dtype=torch.float64)


def own(function):
    return type("Mine", (Regularizer,), {"phi": lambda self, p: function(p)})()


@pytest.mark.parametrize(
    ("spec", "formula", "is_sparse"),
    [
        ("shannon", -X.log(), False),
        ("tsallis", (1 - X) / 2, True),
        ("tsallis(q=1, k=3)", -3 * X.log(), False),
        ("tsallis(0.5, 1)", 2 * (X**-0.5 - 1), False),
        ("tsallis(1.001, 1)", 1000 * (1 - X**0.001), True),
        ("exp", math.e - X.exp(), True),
        ("EXP( Q = 2 , k = 1e0 )", 2 - X * 2**X, True),
        ("cos", (math.pi * X / 2).cos(), True),
        ("cos(theta=pi/4)", (math.pi * X / 4).cos() - 0.5**0.5, True),
        (" 2 * (shannon + tsallis*0.5) ", -2 * X.log() + (1 - X) / 2, False),
        ("1e6*tsallis + 1e-12*shannon", 5e5 * (1 - X), False),
        ("min(shannon, 3*tsallis)", torch.minimum(-X.log(), 1.5 * (1 - X)), True),
    ],
)
def test_specs_give_their_formula_and_print_back(spec, formula, is_sparse):
    regularizer = make_regularizer(spec)
    again = make_regularizer(str(regularizer))
    torch.testing.assert_close(regularizer.phi(X), formula)
    assert torch.equal(again.phi(X), regularizer.phi(X)) and str(again) == str(regularizer)
    assert regularizer.is_sparse is is_sparse
    check_assumptions(regularizer.phi, spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tsalis", "Did you mean 'tsallis'"),
        ("cos(thta=1)", "Did you mean 'theta'"),
        ("cos(theta=2)", "theta"),
        ("tsallis(q=0)", "q must be a finite number >= 1e-12 and <= 100, but got 0"),
        ("exp(q=1)", "q = 1 with k = 0"),
        ("-1*cos", "weight must be a finite number >= 1e-12"),
        ("cos*exp", "product"),
        ("tsallis(2, q=3)", "twice"),
        ("min(cos)", "two"),
        ("", "the end"),
        ("0.5", "not a regularizer"),
        ("__import__('os').getcwd()", "unknown name"),
        ("(" * 50 + "cos" + ")" * 50, "nesting"),
        ("cos+" * 1000 + "cos", "characters"),
        (None, "spec string"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_specs_name_the_cause(spec, message):
    with pytest.raises(ValueError, match=message):
        make_regularizer(spec)


def test_any_text_gives_a_working_regularizer_or_a_value_error():
    rng, accepted = random.Random(0), 0
    pieces = [
        *FAMILIES,
        *[
            "min(",
            "(",
            ")",
            "+",
            "*",
            "/",
            ",",
            "=",
            "-",
            "q",
            "k",
            "theta",
            "pi",
            "e",
            "0",
            "1",
            "2",
            ".5",
            "1e-9",
            "1e999",
            "nan",
            "é",
            "²",
            "\x00",
        ],
        " ",
        "",
    ]
    valid = ["0.3", "*", "cos", "+", "min(", "exp", "(", "q", "=", "2", ")", ",", "tsallis", "(", "3", ",", "1", ")", ")"]
    for _ in range(3000):
        mutated = [rng.choice(pieces) if rng.random() < 0.1 else piece for piece in valid]
        try:
            regularizer = make_regularizer("".join(rng.choice([mutated, rng.choices(pieces, k=rng.randrange(8))])))
        except ValueError:
            continue
        accepted += 1
        assert regularizer.phi(X).isfinite().all() and str(make_regularizer(str(regularizer))) == str(regularizer)
    assert accepted > 100


@pytest.mark.parametrize(
    ("phi", "assumption"),
    [
        (lambda p: 2 - p, r"phi\(1\) must be 0"),
        (lambda p: p - 1, "non-increasing"),
        (lambda p: (1 - p) ** 2, "strictly concave"),
        (lambda p: 1 / p - 1, "strictly concave"),
        (lambda p: (2 - 2 * p).clamp(max=1), "strictly concave"),
        (lambda p: 1 / p - p, "tend to 0"),
        (lambda p: (p - 0.5).log(), "finite"),
        (lambda p: 1 - p.detach(), "differentiable"),
        (lambda p: 1 - math.sqrt(p), "torch operations"),
        (lambda p: (1 - p).sum(), "elementwise"),
    ],
)
def test_a_broken_assumption_is_named(phi, assumption):
    with pytest.raises(ValueError, match=assumption):
        make_regularizer(own(phi))


@pytest.mark.parametrize(
    ("phi", "is_sparse"),
    [
        (lambda p: 1 - p**9, True),
        (lambda p: 1 - p**0.01, True),
        (lambda p: -p.log2(), False),
        (lambda p: 1 - torch.sin(p * math.pi / 2) / 4 - 0.75 * p, True),
        (lambda p: (1 - p * p).sqrt(), True),
    ],
)
def test_valid_functions_are_accepted(phi, is_sparse):
    assert make_regularizer(own(phi)).is_sparse is is_sparse


def test_a_subclass_of_a_family_keeps_its_own_phi():
    class Cubic(Tsallis):
        def phi(self, p):
            return (1 - p**2) / 4

    z = torch.tensor([0.1, 0.0, -0.1])
    torch.testing.assert_close(Cubic().argmax(z), Tsallis(3).argmax(z), atol=1e-3, rtol=0)
    assert not isinstance(Cubic().to_portable(), str)


def test_entropy_counts_zero_as_nothing():
    p = torch.tensor([0.5, 0.5, 0.0])
    assert make_regularizer("shannon").entropy(p).item() == pytest.approx(math.log(2))
    assert make_regularizer("tsallis").entropy(p).item() == pytest.approx(0.25)


def test_the_continuation_matches_its_formula():
    log_x = torch.linspace(0.01, 30, 40, dtype=torch.float64)
    x = log_x.exp()
    torch.testing.assert_close(make_regularizer("shannon").continued_phi(log_x), -log_x)
    # For tsallis, f'(1) = −1/2 and f''(1) = −1.
    torch.testing.assert_close(make_regularizer("tsallis").continued_phi(log_x), (-(x - 1) / 2 - (x * log_x - x + 1)) / x)


@pytest.mark.parametrize("spec", [*FAMILIES, "0.3*cos + exp(q=2)", "tsallis(0.7)", SquareRootRegularizer()])
def test_the_tabulated_bonus_matches_the_definition(spec):
    regularizer = make_regularizer(spec)
    log_density = torch.linspace(-15, 33, 997, dtype=torch.float64, requires_grad=True)
    exact = regularizer.continued_phi(log_density + math.log(0.1)) - regularizer.phi(torch.tensor(0.1))
    bonus = CellBonus(regularizer, 0.1, torch.device("cpu"))(log_density.float())
    (slope,) = torch.autograd.grad(bonus.sum(), log_density)
    torch.testing.assert_close(bonus.double(), exact, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(slope, torch.autograd.grad(exact.sum(), log_density)[0], atol=1e-3, rtol=6e-3)
