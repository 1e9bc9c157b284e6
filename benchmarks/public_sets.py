"""The public data sets, and one way to score any tool's predictions of their test rows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from jobs import Measurements


@dataclass(frozen=True)
class PublicSet:
    """A public data set's files and columns.

    Attributes:
        ids: Categorical columns that are written as numbers. Only the peers are told.
        side_tables: The tables to join.
        ignored: Columns that no tool gets.
        group: The column within whose values the GAUC is computed, if any.
    """

    directory: str
    label: str
    ids: tuple[str, ...] = ()
    side_tables: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    group: str | None = None

    def get_file(self, data: Path, name: str) -> Path:
        """Returns the path of the split or side table `name`."""
        return data / self.directory / f"{name}.csv.gz"

    def read(self, data: Path, split: str) -> tuple[pd.DataFrame, np.ndarray]:
        """The columns and the labels. Of two labels in text, the later one is the positive."""
        frame = pd.read_csv(self.get_file(data, split), dtype=dict.fromkeys(self.ids, str))
        side_types = dict.fromkeys(self.ids, str) if self.group else str  # myFM takes only categories.
        for side_table in self.side_tables:
            frame = frame.merge(pd.read_csv(self.get_file(data, side_table), dtype=side_types), how="left")
        labels = frame.pop(self.label)
        if not pd.api.types.is_numeric_dtype(labels):
            labels = labels == labels.max()
        return frame.drop(columns=list(self.ignored)), labels.to_numpy(float)


CONTEXT = ("daytime", "weekday", "isweekend", "homework", "cost", "weather", "country", "city")
USER_AND_MOVIE = ("user_id", "movie_id")
BINARY = {
    "frappe": PublicSet("frappe", "label", ("user", "item", *CONTEXT)),
    "adult": PublicSet("adult", "income"),
    "criteo-sample": PublicSet("criteo-sample", "label"),
    "flights": PublicSet("flights", "late", ("flight",)),
    "kuairand": PublicSet(
        "kuairand",
        "long_view",
        ("user_id", "video_id", "author_id", "music_id", "tab"),
        ("users", "videos"),
        ("is_click", "is_like"),
        "user_id",
    ),
}
RATINGS = {
    "ml-100k": PublicSet("ml-100k", "rating", USER_AND_MOVIE, ignored=("timestamp",)),
    "ml-100k+time": PublicSet("ml-100k", "rating", (*USER_AND_MOVIE, "timestamp")),
    "ml-100k+sides": PublicSet("ml-100k", "rating", USER_AND_MOVIE, ("users", "movies"), ("timestamp", "title")),
    "ml-1m": PublicSet("ml-1m", "rating", USER_AND_MOVIE),
}


def score_predictions(labels: np.ndarray, predictions: np.ndarray, groups: pd.Series | None = None) -> Measurements:
    """Returns the RMSE for ratings, and otherwise the AUC, the calibration with its 95% error, and any GAUC."""
    errors = predictions - labels
    if labels.max() > 1:
        return {"rmse": float(np.sqrt(np.mean(errors**2)))}
    return {
        "auc": _compute_grouped_auc(labels, predictions, np.zeros(len(labels))),
        "calibration": float(predictions.mean() / labels.mean()),
        "sampling_error": float(1.96 * errors.std() / np.sqrt(len(labels)) / labels.mean()),
    } | ({} if groups is None else {"gauc": _compute_grouped_auc(labels, predictions, groups.to_numpy())})


def _compute_grouped_auc(labels: np.ndarray, predictions: np.ndarray, groups: np.ndarray) -> float:
    """Returns the mean AUC of the groups that have both classes, weighted by their row counts."""
    ranks = pd.Series(predictions, dtype=float).groupby(groups).rank()
    totals = pd.DataFrame({"rows": 1, "positives": labels, "ranks": ranks * labels}).groupby(groups).sum()
    totals = totals.query("0 < positives < rows")
    aucs = (totals.ranks / totals.positives - (totals.positives + 1) / 2) / (totals.rows - totals.positives)
    return float(np.average(aucs, weights=totals.rows))
