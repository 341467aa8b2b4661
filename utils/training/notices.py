"""What a user must be told at the end of a run: that it did harm, or stopped too soon."""

from collections.abc import Iterator

from utils.training.history import History
from utils.training.recipe import Recipe
from utils.wording import counted

HARM = 0.005  # mAP50-95; a smaller loss is within the noise of a run
STEEP_GAIN, STEEP_SHARE = 0.02, 0.1  # in the last third of a run: mAP50-95, and as a share of the final one


def closing_notices(history: History, recipe: Recipe) -> Iterator[str]:
    epochs, maps = len(history.rows), history.maps
    best = maps.get(history.best_epoch + 1)
    if history.start_map is not None and best is not None and best < history.start_map - HARM:
        yield (
            f"Training did harm: the starting weights have mAP50-95 {history.start_map:.3f} on val, and the best epoch "
            f"has {best:.3f}. Keep the starting weights, add more training images, or lower {recipe.rate_keys}"
        )
    planned, closing = recipe.options.epochs, recipe.closing_epochs
    if epochs * recipe.steps_per_epoch <= recipe.warmup_steps:
        advice = "Raise --patience" if epochs < planned else "Train for more --epochs"
        yield (
            f"The run ended in its warm-up, after {epochs * recipe.steps_per_epoch} of its "
            f"{recipe.warmup_steps:.0f} steps, so it has learned little. {advice}"
        )
    elif closing and epochs <= planned - closing:
        yield (
            f"The run stopped before its last {counted(closing, 'epoch')}, with small steps and no mosaic. "
            f"A run with --epochs {epochs} --patience 0 takes as long, has such an ending, and may score higher"
        )
    elif epochs in maps and (earlier := max((count for count in maps if count <= 2 * epochs / 3), default=None)):
        before = max(value for count, value in maps.items() if count <= earlier)
        if maps[epochs] - before > max(STEEP_GAIN, STEEP_SHARE * maps[epochs]):
            yield (
                f"mAP50-95 was still rising: from {before:.3f} by epoch {earlier} to {maps[epochs]:.3f} at epoch "
                f"{epochs}. A run with more --epochs will probably score higher"
            )
