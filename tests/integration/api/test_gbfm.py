"""GBFM through the pipeline, and the study of its pairs."""

import base64
import json
from xml.etree import ElementTree

import keras
import numpy as np
import pandas as pd
import pytest

import fmzoo
from fmzoo.cli import main
from fmzoo.serving.server import serve
from fmzoo.summaries import describe_run
from fmzoo.transform.graph import TransformGraph
from serving_support import build_predict_request, open_stub, to_serving_tensors
from support import HtmlPage, make_click_frame

HTML_NAME = "<script>$a_$&"


@pytest.fixture(scope="module")
def gbfm_run(clicks_file, tmp_path_factory):
    return fmzoo.train(clicks_file, label="click", model="gbfm", out=tmp_path_factory.mktemp("gbfm"))


def test_the_summary_names_the_pairs_and_their_gains(gbfm_run):
    gain = sum(step["gain"] for step in gbfm_run.fit["steps"] if step["kept"] and step["pair"] == ["item", "User ID"])
    [line] = (line for line in describe_run(gbfm_run).splitlines() if "item x User ID" in line)
    assert line.endswith(f"{gain:.4f}")
    assert gain > 0.1
    assert gbfm_run.metrics["auc"] > 0.85


def test_predict_grpc_and_the_keras_file_agree(gbfm_run):
    frame, model = make_click_frame(100, seed=1), fmzoo.load(gbfm_run.out)
    frame.loc[::3, ["User ID", "item", "genres"]] = [42, "zzz", "a|b|c|d|e|drama"]
    frame.loc[::4, ["User ID", "prix (€)"]] = np.nan
    columns, expected = to_serving_tensors(frame, model.declaration), model.predict(frame)
    with serve(gbfm_run.out) as ports, open_stub(ports.grpc) as stub:
        served = stub.Predict(build_predict_request(columns)).outputs["prediction"].float_val
    np.testing.assert_allclose(served, expected, atol=1e-5)
    [directory] = (gbfm_run.out / "pipeline" / "Transform" / "transform_graph").iterdir()
    encoded = TransformGraph(directory, model.declaration)(columns)
    np.testing.assert_allclose(keras.saving.load_model(gbfm_run.keras_file)(encoded)[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("columns", [1, 101])
def test_too_few_or_too_many_columns_are_rejected(tmp_path, columns):
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(50, 1 + columns)))
    with pytest.raises(fmzoo.InputError, match=f"takes 2 to 100 columns, not {columns}"):
        fmzoo.train(frame, label="0", model="gbfm", out=tmp_path)


@pytest.mark.slow
def test_noise_in_lists_alone_gives_a_linear_model(tmp_path):
    frame = make_click_frame(300).assign(tags=np.resize(["a|b", "c"], 300), y=np.random.default_rng(5).random(300))
    run = fmzoo.train(frame[["genres", "tags", "y"]], label="y", model="gbfm", out=tmp_path)
    assert "the model is linear" in describe_run(run)


@pytest.mark.slow
def test_the_study_finds_the_pair_and_keeps_users_text_as_text(write, tmp_path, capfd):
    frame = make_click_frame(4000).rename(columns={"item": HTML_NAME})
    frame[HTML_NAME] = "<b>" + frame[HTML_NAME]
    out = tmp_path / "study"
    assert main(["interactions", str(write(frame.to_csv(index=False))), "--label", "click", "--out", str(out)]) == 0
    assert f"strongest pair is {HTML_NAME}" in capfd.readouterr().out
    assert not (out / "serving").exists()

    findings = json.loads((out / "interactions.json").read_text())
    assert findings["gbfm"][0]["pair"] == findings["fm"][0]["pair"] == [HTML_NAME, "User ID"]
    assert findings["fm"][0]["share"] > 0.5
    assert findings["overlap"][0] | {"greedy": 0} == {"k": 1, "gbfm": 1, "greedy": 0, "chance": 1 / 21}
    without_pairs, first, *_, all_pairs = findings["top_k"]
    assert first["top"] > max(without_pairs["top"], first["random"]) + 0.05
    assert all_pairs["top"] == pytest.approx(findings["metrics"]["fm"]["auc"], abs=1e-4)
    assert {"<b>a", "<b>b", "<b>c"} & set(findings["values"][0]["values"])

    page = HtmlPage(out / "interactions.html")
    assert not page.tags & {"script", "b"}
    assert HTML_NAME in page.text
    assert "<b>" in page.text
    media_types, images = zip(*(source.split(",") for source in page.sources), strict=True)
    assert media_types == ("data:image/svg+xml;base64",) * 6
    assert HTML_NAME in "".join(ElementTree.fromstring(base64.b64decode(images[0])).itertext())


@pytest.mark.slow
def test_the_study_of_noise_is_reported(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((500, 3)), columns=["a", "b", "y"])
    assert fmzoo.interactions(frame, label="y", out=tmp_path)["gbfm"] == []
    text = HtmlPage(tmp_path / "interactions.html").text
    assert "the shortlist kept no pair" in text
    assert "The plots show all 2 steps" in text
    assert "0 picks" not in text
