"""How a study reached its figures, in paragraphs for its report."""

from utils.study.decision import Decision, Rules
from utils.study.facts import Context
from utils.study.points import amount
from utils.study.scores import METRIC_TITLES, VERDICT_METRIC
from utils.study.statistics import ERROR_RATE, POWER
from utils.wording import counted


def method(decision: Decision, rules: Rules, context: Context) -> list[str]:
    comparisons = counted(len(context.arms) - 1, "comparison")
    paragraphs = [
        f"One figure decides, and it is fixed in advance: {METRIC_TITLES[VERDICT_METRIC]} after the last epoch, "
        f"{context.scoring}. Every other figure describes the runs and decides nothing.",
        f"{_interval(decision, rules)} With Bonferroni's correction for {comparisons}, "
        f"the arms' intervals hold together with {1 - ERROR_RATE:.0%} confidence, if scores are about normal.",
        "An arm is better or worse than the baseline where its interval excludes 0. Otherwise it is the same, where "
        f"the interval lies within {amount(rules.margin)} of 0, or else undecided. What a choice could cost is the "
        f"upper {1 - ERROR_RATE:.0%} bound of the best arm's lead over it, which allows for picking among all arms.",
    ]
    if rules.ticks is not None:
        paragraphs.append(
            "A change's effect is the mean difference over all pairs of arms that differ in that change only. "
            "The effects' intervals hold together, apart from those of the arms."
        )
    if rules.sequential:
        paragraphs.append(
            "The scores decided when to stop and which arms to drop. So the intervals are widened, by Robbins's "
            "normal mixture boundary, to hold at every number of seeds at once. A dropped arm is compared on the "
            "seeds that it has."
        )
    elif not rules.folds:
        paragraphs.append(
            f"A number of seeds gives {POWER:.0%} power if the true difference is the observed one, and is rough. "
            "To add seeds until a verdict appears, use --minutes, whose intervals allow for that."
        )
    return [
        *paragraphs,
        "The intervals cover the randomness of training and the sampling of the images."
        if rules.folds
        else "The intervals cover the randomness of training, on these images. --folds covers their sampling too.",
        f"Latency is the median time of the network for one square image in float32, on {context.latency_device}, "
        "without NMS. The networks take turns after a warm-up. Precision and recall are at the confidence with the "
        "best F1.",
    ]


def _interval(decision: Decision, rules: Rules) -> str:
    if rules.folds:
        return (
            "Intervals are Student's t on the differences within each fold. Folds share most of their training "
            "images, so the variance has Nadeau and Bengio's correction."
        )
    if decision.sampling.paired:
        return "A seed clearly shifts all arms alike, so intervals are Student's t on the differences within each seed."
    return (
        "A seed does not clearly shift all arms alike, so runs are not paired. Intervals are Welch's t, from each "
        "arm's own spread, with fewer degrees of freedom where seeds are few."
    )
