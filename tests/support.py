"""Helpers that tests in several directories share."""

import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not here")


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def run_fmzoo(*arguments, **options):
    return run_python("-m", "fmzoo", *arguments, **options)


def make_click_frame(rows=3000, seed=0):
    """A click log with several feature types, missing values, unusual names, and `yes` as the majority class."""
    rng = np.random.default_rng(seed)
    user, item = rng.integers(40, size=rows), rng.integers(3, size=rows)
    genres = rng.choice(["drama", "comedy", "drama|comedy", "horror|drama|war", ""], rows)
    price = rng.lognormal(1, 1, rows).round(2)
    score = 2 * np.where(user % 2 == item % 2, 1, -1) - np.log(price) + (genres == "comedy") + 2
    return pd.DataFrame(
        {
            "row": np.arange(rows),
            # Neighbours here are one number in float32.
            "User ID": np.where(rng.random(rows) < 0.05, np.nan, 10**12 + user),
            "item": np.array(["a", "b", "c"])[item],
            "code": rng.choice(["007", "07", "7"], rows),
            "genres": genres,
            "prix (€)": np.where(rng.random(rows) < 0.05, np.nan, price),
            "age": rng.integers(18, 80, rows),
            "spend": (rng.random(rows) ** 8 * 1e9).round(1),
            "site": "home",
            "click": np.where(rng.logistic(size=rows) < score, "yes", "no"),
        }
    )


def make_noise(row_count, cardinalities, seed=0):
    """Independent categorical columns c0, c1 and so on, and a label that depends on none."""
    rng = np.random.default_rng(seed)
    columns = {
        f"c{i}": np.char.add("v", rng.integers(size, size=row_count).astype(str))
        for i, size in enumerate(cardinalities)
    }
    return pd.DataFrame(columns | {"click": rng.integers(2, size=row_count)})


class HtmlPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data
