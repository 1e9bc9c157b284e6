"""`fmzoo importance`, on the shared runs."""

import base64
import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error

import fmzoo
from fmzoo.cli import main
from support import HtmlPage, make_click_frame


def test_importance_is_the_rise_in_the_rmse_of_predict(regression, prices):
    model, rng = fmzoo.load(regression.out), np.random.default_rng(1)

    def compute_rmse(frame):
        return root_mean_squared_error(frame.price, model.predict(frame))

    actual = model.importance(prices, repeats=1).set_index("column")
    for name in ("town", "kind"):
        expected = compute_rmse(prices.assign(**{name: rng.permutation(prices[name])})) - compute_rmse(prices)
        assert actual.importance[name] == pytest.approx(expected, rel=0.05)
        assert 0 < actual.standard_error[name] < 0.03 * expected


def test_command_writes_every_input_as_csv_with_the_planted_columns_first(clicks, model, write, capfd):
    path = write((frame := make_click_frame(seed=1)).to_csv(index=False))
    assert main(["importance", str(clicks.out), str(path), "--rows", "1000", "--repeats", "2", "--seed", "3"]) == 0
    out, err = capfd.readouterr()
    table = pd.read_csv(io.StringIO(out))
    assert "on 1,000 rows" in err
    assert sorted(table.column) == [column.name for column in model.declaration.columns]
    assert set(table.column[:3]) == {"User ID", "item", "prix (€)"}
    pd.testing.assert_frame_equal(table, model.importance(frame, rows=1000, repeats=2, seed=3), rtol=1e-5)


def test_alias_has_the_figures_of_its_key(model, monkeypatch, capfd):
    monkeypatch.setattr(model._version, "schema", replace(model.declaration, aliases={"code": "item"}))
    table = model.importance(make_click_frame(300), repeats=1).set_index("column")
    assert table.loc["code"].tolist() == table.loc["item"].tolist()
    assert "'code' is an alias of 'item'" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (make_click_frame(50).assign(click="yes"), {}, "AUC .* is undefined; give rows of both classes"),
        (make_click_frame(50).drop(columns="click"), {}, "no column 'click'"),
        (make_click_frame(50), {"repeats": 0}, "repeats= must be at least 1, not 0"),
        (make_click_frame(50), {"rows": 1}, "rows= must be at least 2, not 1"),
    ],
)
def test_invalid_input_is_rejected(model, frame, options, message):
    with pytest.raises(fmzoo.InputError, match=message):
        model.importance(frame, **options)


def test_retrieval_model_is_rejected(model, monkeypatch):
    monkeypatch.setattr(model._version, "schema", replace(model.declaration, task="retrieval"))
    with pytest.raises(fmzoo.InputError, match="is a retrieval model, and permutation importance needs a label"):
        model.importance("absent.csv")


def test_report_plots_every_input(clicks, model):
    plots = [base64.b64decode(source.partition(",")[2]).decode() for source in HtmlPage(clicks.report).sources]
    [plot] = (plot for plot in plots if "drop in AUC" in plot)
    assert [column.name for column in model.declaration.columns if f">{column.name}<" not in plot] == []
