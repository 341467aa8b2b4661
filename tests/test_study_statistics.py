"""The verdict of a study: its error rate, its power, and the cases in which it has nothing to stand on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.study_support import made_up_findings
from utils.study.statistics import Outcome, Paired, judge, pair, seeds_for_effect, seeds_needed

STUDIES = 4000
SLACK = 3 * np.sqrt(0.05 * 0.95 / STUDIES)  # three standard errors of a rate of 5%


def simulated_outcomes(seeds, noise, effects=0.0):
    """(studies, arms). Each seed shifts all arms alike, by more than the `noise` of any of them."""
    random = np.random.default_rng(0)
    own = random.normal(size=(STUDIES, seeds, len(noise))) * noise + effects
    together = pair((0.5 + random.normal(0, 0.02, (STUDIES, seeds, 1)) + own).T)
    studies = (Paired(*(array[..., index] for array in vars(together).values())) for index in range(STUDIES))
    return np.array([[judge(study, arm, False) for arm in range(len(noise))] for study in studies])


@pytest.mark.parametrize(
    ("seeds", "noise"),
    [(2, [0.005] * 2), (3, [0.005] * 5), (10, [0.005] * 10), (5, [0.0005, 0.0005, 0.0005, 0.0005, 0.01])],
    ids=["smallest", "usual", "large", "one arm strays"],
)
def test_without_a_true_difference_few_studies_declare_one(seeds, noise):
    rate = np.isin(simulated_outcomes(seeds, noise), [Outcome.BETTER, Outcome.WORSE]).any(axis=1).mean()
    assert 0.03 < rate < 0.05 + SLACK


def test_planted_differences_are_found_under_a_larger_seed_effect():
    outcomes = simulated_outcomes(5, [0.002] * 4, effects=[0, 0.01, -0.01, 0])
    assert (outcomes[:, 1] == Outcome.BETTER).mean() > 0.95
    assert (outcomes[:, 2] == Outcome.WORSE).mean() > 0.95
    assert (outcomes[:, 3] == Outcome.INDISTINGUISHABLE).mean() > 0.97


def test_an_interval_worked_by_hand():
    # Differences 0.01, 0.02, 0.03: mean 0.02, deviation 0.01. A t table has 4.303 for 2 degrees of freedom.
    scores = pair(np.array([[0.50, 0.40, 0.60], [0.51, 0.42, 0.63]]))
    assert scores.mean == pytest.approx([0.5, 0.52])
    assert scores.spread[0] == pytest.approx(0.1)
    assert (scores.low[1], scores.high[1]) == pytest.approx(
        (0.02 - 0.04303 / 3**0.5, 0.02 + 0.04303 / 3**0.5), abs=1e-5
    )


def test_intervals_are_scipys_at_the_corrected_level():
    values = np.random.default_rng(1).uniform(0.4, 0.5, (5, 6))
    scores = pair(values)
    for arm in range(1, 5):
        expected = stats.ttest_rel(values[arm], values[0]).confidence_interval(1 - 0.05 / 4)
        assert (scores.low[arm], scores.high[arm]) == pytest.approx(tuple(expected))


def test_seeds_needed_is_the_textbook_figure():
    # A paired t test of half a standard deviation needs 34 pairs for 80% power at 5%.
    assert seeds_for_effect(0.5, comparisons=1) == 34


def test_the_seeds_needed_do_give_that_power_among_several_arms():
    needed = seeds_for_effect(1, comparisons=3)
    outcomes = simulated_outcomes(needed, [0, 0.01, 0.01, 0.01], effects=[0, 0.01, 0, 0])
    assert (outcomes[:, 1] == Outcome.BETTER).mean() == pytest.approx(0.82, abs=0.04)


def test_advice_from_three_seeds_gives_about_the_stated_power():
    # The true difference is one standard deviation. Planning for the observed spread itself gives about 0.6.
    pilots = [
        pair(values) for values in np.random.default_rng(0).normal([[0], [1], [0], [0], [0]], 0.5**0.5, (300, 5, 3))
    ]
    advice = [seeds_needed(pilot, 1) for pilot in pilots if judge(pilot, 1, False) is Outcome.INDISTINGUISHABLE]
    seeds = np.array([count for count in advice if count])
    power = stats.nct.sf(stats.t.isf(0.025 / 4, seeds - 1), seeds - 1, np.sqrt(seeds))
    assert power.mean() == pytest.approx(0.8, abs=0.06)


def test_a_tiny_difference_is_past_the_cap():
    arm = made_up_findings({"ciou": [0.5] * 3, "eiou": [0.49, 0.5001, 0.51]}).arms[1]
    assert arm.seeds_needed is None
    assert "more than 100 seeds" in arm.sentence


def test_the_verdict_rests_on_val_alone():
    findings = made_up_findings({"ciou": [0.50, 0.52, 0.54], "eiou": [0.60, 0.621, 0.639], "iou": [0.4, 0.421, 0.439]})
    assert findings.scores["test"]["map"].high[1] < 0  # the made-up test split says the opposite
    assert findings.headline == "eiou is better than ciou. iou is worse."


@pytest.mark.filterwarnings("error")
def test_one_seed_gives_no_verdict():
    findings = made_up_findings({"ciou": [0.1], "eiou": [0.9]})
    assert findings.headline == "One seed gives no verdict."
    assert findings.arms[1].outcome is Outcome.NO_VERDICT
    assert findings.primary.difference[1] == pytest.approx(0.8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("other", [[0.1, 0.2, 0.3], [0.2, 0.3, 0.4]], ids=["equal", "constant difference"])
def test_differences_without_spread_give_no_verdict(other):
    findings = made_up_findings({"ciou": [0.1, 0.2, 0.3], "eiou": other})
    assert findings.arms[1].outcome is Outcome.NO_VERDICT
    assert findings.headline == "These runs give no verdict."


def test_a_diverged_run_scores_zero_everywhere():
    findings = made_up_findings({"ciou": [0.5, 0.5, 0.5], "nwd": [0.6, None, 0.6]})
    assert (findings.arms[1].outcome, findings.arms[1].diverged_seeds) == (Outcome.DIVERGED, [1])
    assert findings.primary.mean[1] == pytest.approx(0.4)
    assert findings.by_epoch.values[1, 1].tolist() == [0.1, 0]
    assert not findings.by_iou.values[1, 1].any()
    assert not findings.by_class.values[1, 1].any()
    assert findings.headline.endswith("Runs of nwd diverged.")


@given(st.integers(2, 40), st.floats(-0.2, 0.4), st.integers(0, 1000))
def test_diverging_never_flatters_an_arm(seeds, effect, draw):
    baseline, other = np.random.default_rng(draw).normal([[0.3], [0.3 + effect]], 0.005, (2, seeds)).tolist()
    whole = made_up_findings({"a": baseline, "b": other})
    broken = made_up_findings({"a": baseline, "b": [None, *other[1:]]})
    assert broken.arms[1].outcome is Outcome.DIVERGED
    assert np.isnan(broken.primary.margin[1])
    assert broken.primary.mean[1] < whole.primary.mean[1]


def test_a_diverged_baseline_is_named_and_makes_no_winner():
    findings = made_up_findings({"ciou": [0.5, *[None] * 9], "eiou": np.linspace(0.4, 0.41, 10).tolist()})
    assert "Runs of ciou diverged" in findings.headline
    assert (findings.arms[1].outcome, findings.arms[1].seeds_needed) == (Outcome.NO_VERDICT, None)


def test_models_that_learned_nothing_give_no_verdict():
    findings = made_up_findings({"a": [0.001, 0.002], "b": [0.00301, 0.004]})
    assert findings.primary.low[1] > 0
    assert findings.headline == "These runs give no verdict."
    assert "learned too little" in findings.context.notes[0]
    assert not made_up_findings({"a": [0.1, 0.2], "b": [0.3, 0.1]}).context.notes
