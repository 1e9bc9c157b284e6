import pytest

from fmzoo.analysis.reports.interactions_report import render_interactions_report, summarize_results
from fmzoo.analysis.reports.training_report import render_training_report
from fmzoo.core.fit_report import FitReport
from fmzoo.core.schema import FeatureSchema
from fmzoo.serving.validation_result import Check, MetricEstimate, ValidationResult
from support import HtmlPage

MARKUP = "<b>genre</b>"
STEP = {"pair": [MARKUP, "user"], "loss": 0.5, "gain": 0.0625, "train_gain": 0.1, "greedy_gain": 0.01, "kept": True}
INTERACTION_RESULTS = {
    "label": "click",
    "metrics": {"fm": {"auc": 0.8111}, "gbfm": {"auc": 0.8222}, "greedy": {"auc": 0.7333}},
    "gbfm": [STEP, STEP],
    "greedy": [],
    "steps": {"gbfm": [STEP, STEP], "greedy": [STEP | {"kept": False}]},
    "fm": [
        {"pair": [MARKUP, "user"], "share": 0.875, "plain_share": 0.625},
        {"pair": ["item", "user"], "share": 0.125, "plain_share": 0.375},
    ],
    "values": [{"pair": [MARKUP, "user"], "values": ["drama", "u1"], "product": -1.5, "rows": 1234}],
    "top_k": [{"k": k, "top": auc, "random": 0.7} for k, auc in enumerate([0.7, 0.8, 0.8111])],
    "overlap": [{"k": 1, "chance": 0.5, "gbfm": 1, "greedy": 0}],
}


def make_metrics(auc, row_count):
    return {"auc": auc, "log_loss": 0.5, "rows": row_count}


def parse_html(html, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    path.write_text(html, encoding="utf-8")
    return HtmlPage(path)


@pytest.fixture(scope="module")
def training_page(tmp_path_factory):
    curves = {"roc": [[0, 0.2, 1], [0, 0.7, 1]], "calibration": [[0.1, 0.9], [0.2, 0.8]]}
    findings = curves | {
        "metrics": make_metrics(0.8111, 1000),
        "last": curves | {"version": 1, "metrics": make_metrics(0.7222, 900), "ours": make_metrics(0.8333, 900)},
        "slices": {MARKUP: [{"value": "drama", **make_metrics(0.6444, 10)}]},
        "importance": {"metric": "auc", "row_count": 2345, "input_count": 2, "columns": [[MARKUP, 0.1, 0.01]]},
    }
    html = render_training_report(
        FeatureSchema("click", "binary", positive="yes", features={MARKUP: "categorical"}),
        "deepfm",
        version=2,
        validation_result=ValidationResult(
            True, MetricEstimate(), [Check("a rule", "auc", 0.8111, 0.5555)], ["a remark"]
        ),
        fit_report=FitReport({"rows": 4321}, "", "epoch", {"training": [0.6, 0.4], "validation": [0.6, 0.5]}, 2),
        findings={"labels": {"click": findings}, "warnings": ["a warning"], "blank": {MARKUP: 0.125}},
        anomalies=["an anomaly"],
        durations={"Transform": None, "Trainer": 98.7},
    )
    return parse_html(html, tmp_path_factory)


@pytest.fixture(scope="module")
def interactions_page(tmp_path_factory):
    return parse_html(render_interactions_report(INTERACTION_RESULTS), tmp_path_factory)


@pytest.mark.parametrize(("fixture_name", "plot_count"), [("training_page", 4), ("interactions_page", 6)])
def test_report_embeds_each_plot_as_svg(request, fixture_name, plot_count):
    sources = request.getfixturevalue(fixture_name).sources
    assert [source.partition(",")[0] for source in sources] == ["data:image/svg+xml;base64"] * plot_count
    assert len(set(sources)) == plot_count


@pytest.mark.parametrize("fixture_name", ["training_page", "interactions_page"])
def test_report_escapes_column_names(request, fixture_name):
    page = request.getfixturevalue(fixture_name)
    assert MARKUP in page.text
    assert "b" not in page.tags


def test_training_report_shows_its_inputs(training_page):
    numbers = ["4,321", "2,345", "0.8111", "0.7222", "0.8333", "0.6444", "0.5555", "12.5%", "98.7"]
    texts = ["deepfm", "version 2", "version 1", "drama", "a rule", "a remark", "a warning", "an anomaly", "Transform"]
    assert [expected for expected in numbers + texts if expected not in training_page.text] == []


def test_interactions_report_shows_its_results_and_summaries(interactions_page):
    numbers = ["0.8111", "0.8222", "0.7333", "87.5%", "62.5%", "0.1250", "-1.500", "1,234"]
    texts = ["click", "drama", *summarize_results(INTERACTION_RESULTS).values()]
    assert [expected for expected in numbers + texts if expected not in interactions_page.text] == []
