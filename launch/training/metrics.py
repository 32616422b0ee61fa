"""The record of each epoch, as JSON Lines and as a plot."""

import io
import json
import math
from typing import TypeAlias

Record: TypeAlias = dict[str, float]


def json_lines(history: list[Record]) -> bytes:
    """JSON has no NaN or infinity, so a loss that has diverged is null."""
    records = (
        {key: value if math.isfinite(value) else None for key, value in record.items()}
        for record in history
    )
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def plot(history: list[Record], title: str) -> bytes:
    """A PNG of the losses and the accuracy."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    loss, accuracy = figure.subplots(1, 2, sharex=True)
    epochs = [record["epoch"] for record in history]
    for axes, key, label, colour in [
        (loss, "train_loss", "training", "C0"),
        (loss, "val_loss", "validation", "C1"),
        (accuracy, "val_accuracy", "validation", "C1"),
    ]:
        values = [record.get(key, math.nan) for record in history]
        axes.plot(epochs, values, ".-", label=label, color=colour)
    for axes, label in [(loss, "cross-entropy"), (accuracy, "top-1 accuracy")]:
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=120)
    return file.getvalue()
