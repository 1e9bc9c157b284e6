"""Pipeline runs are slow, so the tests share these."""

import numpy as np
import pandas as pd
import pytest

import fmzoo
from fmzoo.serving.server import serve
from pipeline_support import FAST_TRAIN_OPTIONS, TEMPLATE_FRAME
from serving_support import open_stub
from support import make_click_frame


@pytest.fixture(scope="session")
def clicks_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "clicks.csv"
    make_click_frame().to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def clicks(clicks_file, tmp_path_factory):
    """The paper's DeepFM as it was validated. `test_target_statistics.py` has a run with all defaults."""
    options = {"label": "click", "item": "item", "target_statistics": False, "refit": False}
    return fmzoo.train(clicks_file, **options, out=tmp_path_factory.mktemp("clicks"))


@pytest.fixture(scope="session")
def fast_run_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "clicks.csv"
    TEMPLATE_FRAME.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def fast_run(fast_run_file, tmp_path_factory):
    """An FM without a search, with which other ways to run the pipeline are compared."""
    return fmzoo.train(fast_run_file, out=tmp_path_factory.mktemp("fast"), **FAST_TRAIN_OPTIONS)


@pytest.fixture(scope="session")
def model(clicks):
    return fmzoo.load(clicks.out)


@pytest.fixture(scope="session")
def ports(clicks):
    with serve(clicks.out) as ports:
        yield ports


@pytest.fixture(scope="session")
def stub(ports):
    with open_stub(ports.grpc) as stub:
        yield stub


@pytest.fixture(scope="session")
def prices():
    """Prices in the millions, which depend on a pair of ids."""
    rng = np.random.default_rng(0)
    town, kind = rng.integers(12, size=4000), rng.integers(6, size=4000)
    price = 5e6 + 1e5 * (np.sin(town) * np.cos(kind) + 0.05 * rng.normal(size=4000))
    return pd.DataFrame({"town": town, "kind": kind.astype(str), "price": price})


@pytest.fixture(scope="session")
def regression(prices, tmp_path_factory):
    """An FM, trained on DataFrames."""
    out = tmp_path_factory.mktemp("prices")
    return fmzoo.train(prices[:3000], valid=prices[3000:], label="price", model="fm", dim=4, out=out)
