"""The runner's judge, on made-up runs of four steps of gradient descent."""

from pathlib import Path

import numpy as np
import pytest

from tests.conformance.runner import SCENARIOS, Run, judge

REDRAWN = "%%fitbatch: The random draws (dropout, noise) are no longer those of a plain run."
GRADIENTS = 1 + np.random.default_rng(0).normal(size=(4, 40))
NOISE = 0.5 * np.random.default_rng(1).normal(size=GRADIENTS.shape)


def run_of(gradients, shown="", *, has_optimizer=True, in_float64=True):
    """A body of 32 weights and a head of 8."""
    change = -0.1 * gradients.sum(0)
    return Run(
        shown=shown,
        in_float64=in_float64,
        gradients=list(gradients) if has_optimizer else [],
        before={"body": np.zeros(32), "head": np.zeros(8)},
        after={"body": change[:32], "head": change[32:]},
    )


def verdict(name, gradients, shown, **options):
    plain, fitted = run_of(GRADIENTS, **options), run_of(gradients, shown, **options)
    return judge(Path(name), SCENARIOS["half"], plain, fitted)[0]


def negated(part):
    gradients = GRADIENTS.copy()
    gradients[part] *= -1
    return gradients


@pytest.mark.parametrize("name", ["random_a.py", "bn_a.py"])
@pytest.mark.parametrize(
    "gradients",
    [-GRADIENTS, negated(np.s_[3]), negated(np.s_[:, 32:]), 2 * GRADIENTS, 0.5 * GRADIENTS, NOISE],
    ids=["negated", "one_step_negated", "one_layer_negated", "doubled", "halved", "only_noise"],
)
def test_a_wrong_gradient_is_wrong_whatever_the_cell_says(name, gradients):
    assert verdict(name, gradients, f"{REDRAWN} BatchNorm sees micro-batches.") == "WRONG"


def test_without_an_optimizer_of_pytorchs_the_weights_show_it():
    assert verdict("random_a.py", -GRADIENTS, REDRAWN, has_optimizer=False) == "WRONG"
    assert verdict("random_a.py", GRADIENTS + NOISE, REDRAWN, has_optimizer=False) == "right"


def test_noise_is_right_only_where_a_random_case_is_told_of_other_draws():
    assert verdict("random_a.py", GRADIENTS + NOISE, REDRAWN) == "right"
    assert verdict("random_a.py", GRADIENTS + NOISE, "") == "WRONG"
    assert verdict("bn_a.py", GRADIENTS + NOISE, f"{REDRAWN} BatchNorm") == "WRONG"


def test_rounding_of_32_bits_is_allowed_only_in_32_bits():
    rounded = GRADIENTS * (1 + 1e-6)
    assert verdict("bn_a.py", rounded, "", in_float64=False) == "right"
    assert verdict("bn_a.py", rounded, "") == "WRONG"
