"""The verdict of a study: its error rate, its power, and the cases in which it has nothing to stand on."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.verdicts import SCENARIOS, factorial_ticks, simulate
from tests.study_support import made_up_findings
from utils.study.decision import Outcome, Race, Rules, decide, judge
from utils.study.effects import effect_weights
from utils.study.statistics import Sampling, compare_arms, critical_t, seeds_needed

NOISE = np.array([-0.001, 0.0005, 0.001, -0.0005])


def compared(values, **sampling):
    """The comparison of (arms, seeds, ...) `values`, and the sampling that it assumed."""
    values = np.array(values)
    chosen = Sampling(np.full(len(values), values.shape[1]), np.zeros(len(values), bool), **sampling)
    return compare_arms(values, chosen), chosen


def decided(values, **rules):
    return decide(np.array(values), np.zeros(np.shape(values), bool), Rules(**rules))


def raced(values, **rules):
    race = Race(*values.shape, Rules(sequential=True, **rules), first_look=3)
    while race.needed.any():
        race.add_round(values[race.needed, race.rounds], np.zeros(race.needed.sum(), bool))
    return race.decision


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_false_verdicts_are_rare(scenario):
    """A quick look for gross faults, with three standard errors of room. The benchmark measures the rates."""
    studies = 25 if scenario.stops else 200
    rates = simulate(scenario, studies)
    for fault in "False better", "False worse", "False same", "An interval misses", "Cost understated":
        assert rates[fault] <= 0.05 + 3 * np.sqrt(0.05 * 0.95 / studies)


@pytest.mark.parametrize("spreads", [(1, 1), (1, 4), (1, 0)])
def test_a_sequential_interval_holds_at_all_looks_and_an_ordinary_one_does_not(spreads):
    values = np.random.default_rng(0).normal(size=(2, 30, 3000)) * np.array(spreads)[:, None, None]
    misses = {}
    for sequential in False, True:
        looks = [compared(values[:, :seeds], sequential=sequential)[0] for seeds in range(3, 31)]
        misses[sequential] = np.any([(look.low[1] > 0) | (look.high[1] < 0) for look in looks], 0).mean()
    assert 0.01 < misses[True] <= 0.05 < 0.15 < misses[False]


@pytest.mark.parametrize("seeds", [2, 3, 5, 12])
@pytest.mark.parametrize("ratio", [1, 3, 20])
def test_intervals_hold_whatever_the_spreads(seeds, ratio):
    scores, _ = compared(np.random.default_rng(0).normal(size=(2, seeds, 20_000)) * np.array([1, ratio])[:, None, None])
    assert ((scores.low[1] > 0) | (scores.high[1] < 0)).mean() < 0.055


def test_a_paired_interval_worked_by_hand():
    # Differences 0.01, 0.02, 0.03: mean 0.02, deviation 0.01. A t table has 4.303 for 2 degrees of freedom.
    scores, _ = compared([[0.50, 0.40, 0.60], [0.51, 0.42, 0.63]], paired=True)
    assert scores.mean == pytest.approx([0.5, 0.52])
    assert scores.spread[0] == pytest.approx(0.1)
    assert (scores.low[1], scores.high[1]) == pytest.approx(0.02 + np.array([-1, 1]) * 0.04303 / 3**0.5, abs=1e-5)


def test_intervals_are_scipys_at_the_corrected_level():
    values = np.random.default_rng(1).normal(0.5, [[0.01], [0.02], [0.005]], (3, 30))
    for paired, test in (True, stats.ttest_rel), (False, partial(stats.ttest_ind, equal_var=False)):
        scores, _ = compared(values, paired=paired)
        for arm in 1, 2:
            low, high = test(values[arm], values[0]).confidence_interval(1 - 0.05 / 2)
            assert scores.difference[arm] == pytest.approx((low + high) / 2)
            assert scores.estimate.margin[arm] == pytest.approx((high - low) / 2, rel=1e-9 if paired else 0.003)


def test_folds_have_the_corrected_variance():
    # Two seeds on three folds. The folds' differences are 0.01, 0.02 and 0.03, and each holds out a half of train.
    decision = decided([[0.5, 0.4, 0.6] * 2, [0.50, 0.42, 0.64, 0.52, 0.42, 0.62]], folds=3)
    assert decision.scores.estimate.margin[1] == pytest.approx(4.303 * 0.01 * (1 / 3 + 1 / 2) ** 0.5, rel=1e-3)


def test_the_sequential_boundary_is_where_the_mixture_likelihood_ratio_reaches_twenty():
    seeds = 10**6  # so that Student's t is normal
    z = critical_t(seeds, np.array(1.0), 0.05, sequential=True)
    ratio = stats.norm.pdf(z, scale=(1 + 2 * seeds) ** 0.5) / stats.norm.pdf(z)
    assert ratio == pytest.approx(20, rel=1e-3)


def test_runs_are_paired_only_where_seeds_matter():
    own = np.random.default_rng(0).normal(0.5, 0.004, (5, 5))
    plain, shifted = decided(own), decided(own + np.linspace(0, 0.08, 5))
    assert (plain.sampling.paired, shifted.sampling.paired) == (False, True)
    paired_margins = compared(own, paired=True)[0].estimate.margin[1:]
    assert shifted.scores.estimate.margin[1:] == pytest.approx(paired_margins)
    assert plain.scores.estimate.margin[1:].mean() < 0.9 * paired_margins.mean()


@pytest.mark.parametrize(
    ("low", "high", "outcome"),
    [(0.1, 0.5, "better"), (-3, -0.1, "worse"), (-0.9, 0.9, "the same"), (-0.2, 1.1, "undecided")],
)
def test_verdicts(low, high, outcome):
    assert judge(low, high, margin=1) == outcome


def test_the_baseline_is_kept_where_nothing_matters():
    findings = made_up_findings({"ciou": 0.5 + NOISE, "eiou": 0.5005 - NOISE})
    assert findings.reasons == ["eiou is the same as ciou, to within 1 point."]
    # The lead is 0.05 points, with a standard error of 0.0645. A t table has 2.11 for 4.2 degrees, one-sided.
    assert findings.headline == "Keep ciou. At worst, another arm is 0.19 points better."
    assert findings.decision.is_final
    narrow = made_up_findings({"ciou": 0.5 + NOISE, "eiou": 0.5005 - NOISE}, margin=0.0005)
    assert (narrow.arms[1].outcome, narrow.decision.is_final) == (Outcome.UNDECIDED, False)
    assert "--minutes" in narrow.reasons[-1]


def test_a_faster_arm_within_the_margin_is_named():
    scores = {"a": 0.5 + NOISE, "large": 0.55 - NOISE, "small": 0.545 + np.roll(NOISE, 1), "tiny": 0.4 + NOISE}
    findings = made_up_findings(scores, latencies=[0.01, 0.02, 0.012, 0.001])
    assert findings.choice.label == "large"
    assert findings.reasons[-2] == "large takes 100% more time for an image than the baseline."
    assert findings.reasons[-1].startswith("For speed, use small: it takes 40% less time, and costs at most 0.7")


def test_effects_are_those_of_least_squares():
    ticks, scores = factorial_ticks(3), np.random.default_rng(0).normal(size=8)
    fitted = np.linalg.lstsq(np.column_stack([np.ones(8), ticks.T]), scores)[0]
    assert effect_weights(ticks) @ scores == pytest.approx(fitted[1:])
    cumulative = np.triu(np.ones((3, 4), bool), 1)
    assert effect_weights(cumulative) @ scores[:4] == pytest.approx(np.diff(scores[:4]))


def test_a_factorial_design_finds_an_effect_that_no_single_arm_shows():
    ticks = factorial_ticks(4)
    decision = decided(np.random.default_rng(0).normal(0.5, 0.005, (16, 3)) + 0.008 * ticks[0, :, None], ticks=ticks)
    assert Outcome.BETTER not in decision.outcomes
    assert decision.effect_outcomes == [Outcome.BETTER, *[Outcome.SAME] * 3]
    assert ticks[:, decision.choice].tolist() == [True, False, False, False]


def test_where_changes_add_up_the_cost_is_what_the_other_ticks_could_gain():
    findings = made_up_findings({"baseline": 0.5 + NOISE, "A": 0.53 - NOISE, "B": 0.5 - NOISE, "A + B": 0.53 + NOISE})
    assert findings.choice.label == "A"
    # B's effect is 0, with a standard error of 0.0456 points. A t table has 2.87 for 6.6 degrees at 97.5%.
    assert findings.reasons[-1].endswith("If their effects simply add up, this choice costs at most 0.14 points.")


def test_changes_that_undo_each_other_are_noted():
    scores = {"baseline": 0.5 + NOISE, "A": 0.53 - NOISE, "B": 0.52 + NOISE, "A + B": 0.51 - NOISE}
    findings = made_up_findings(scores)
    assert findings.context.notes[0].startswith("A and B interact: together they give -4.00 [")
    assert "add up" not in " ".join(findings.reasons)
    assert findings.choice.label == "A"


def test_a_race_drops_the_poor_arm_and_stops_once_it_has_decided():
    values = np.random.default_rng(0).normal([[0.5], [0.52], [0.519], [0.3]], 0.004, (4, 100))
    decision = raced(values)
    assert decision.outcomes[1:] == [Outcome.BETTER, Outcome.BETTER, Outcome.WORSE]
    assert decision.is_final
    assert decision.costs[decision.choice] <= 0.01
    assert decision.sampling.counts[3] < decision.sampling.counts[0] == decision.sampling.counts[1] < 20


def test_a_harmful_arm_is_not_dropped_before_its_verdict():
    studies = np.random.default_rng(0).normal([[0.5], [0.5], [0.45]], 0.012, (20, 3, 40))
    assert {raced(values, margin=0.03).outcomes[2] for values in studies} == {Outcome.WORSE}


def test_where_the_baseline_is_beaten_an_arm_like_it_needs_no_verdict():
    findings = made_up_findings({"a": 0.5 + 10 * NOISE, "b": 0.5 - 10 * NOISE, "c": 0.7 + np.roll(NOISE, 1)})
    assert findings.reasons == ["c is better than a.", "b is out, as another arm is better."]
    assert findings.decision.is_final


def test_seeds_needed_is_near_the_textbook_figure():
    # A paired t test of half a standard deviation needs 34 pairs for 80% power. The pilot's doubt adds a few.
    differences = stats.zscore(np.arange(20), ddof=1) + 0.5
    scores, sampling = compared([np.zeros(20), differences], paired=True)
    assert 34 < seeds_needed(scores, 1, sampling, margin=0.01) < 45


def test_a_tiny_difference_under_a_tiny_margin_is_past_the_cap():
    arm = made_up_findings({"ciou": [0.5] * 3, "eiou": [0.49, 0.5001, 0.51]}, margin=0.001).arms[1]
    assert arm.seeds_needed is None
    assert "more than 100 seeds" in arm.remark


def test_the_verdict_rests_on_val_alone():
    findings = made_up_findings({"ciou": [0.50, 0.52, 0.54], "eiou": [0.60, 0.621, 0.639], "iou": [0.4, 0.421, 0.439]})
    assert findings.scores["test"]["map"].high[1] < 0  # the made-up test split says the opposite
    assert findings.reasons == ["eiou is better than ciou.", "iou is worse than ciou."]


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


def test_a_diverged_run_scores_zero_everywhere():
    findings = made_up_findings({"ciou": [0.5, 0.5, 0.5], "nwd": [0.6, None, 0.6]})
    assert (findings.arms[1].outcome, findings.arms[1].diverged_runs) == (Outcome.DIVERGED, [1])
    assert findings.primary.mean[1] == pytest.approx(0.4)
    assert findings.by_epoch.values[1, 1].tolist() == [0.1, 0]
    assert not findings.by_iou.values[1, 1].any()
    assert not findings.by_class.values[1, 1].any()
    assert "Runs of nwd diverged." in findings.reasons
    assert findings.choice.label == "ciou"


@given(st.integers(2, 40), st.floats(-0.2, 0.4), st.integers(0, 1000))
def test_diverging_never_flatters_an_arm(seeds, effect, draw):
    baseline, other = np.random.default_rng(draw).normal([[0.3], [0.3 + effect]], 0.005, (2, seeds)).tolist()
    whole = made_up_findings({"a": baseline, "b": other})
    broken = made_up_findings({"a": baseline, "b": [None, *other[1:]]})
    assert broken.arms[1].outcome is Outcome.DIVERGED
    assert np.isnan(broken.primary.low[1])
    assert broken.primary.mean[1] < whole.primary.mean[1]


def test_a_diverged_baseline_is_named_and_makes_no_winner():
    findings = made_up_findings({"ciou": [0.5, *[None] * 9], "eiou": np.linspace(0.4, 0.41, 10).tolist()})
    assert "Runs of ciou diverged." in findings.reasons
    assert (findings.arms[1].outcome, findings.arms[1].seeds_needed) == (Outcome.NO_VERDICT, None)


def test_models_that_learned_nothing_give_no_verdict():
    findings = made_up_findings(
        {
            "a": [0.001, 0.0011],
            "b": [
                0.004,
                0.0041,
            ][::-1],
        }
    )
    assert findings.primary.low[1] > 0
    assert findings.headline == "These runs give no verdict."
    assert "learned too little" in findings.context.notes[0]
    assert not made_up_findings({"a": [0.1, 0.2], "b": [0.3, 0.1]}).context.notes
