"""Training on positive events, and the signatures that take keys."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from sklearn.metrics import ndcg_score, roc_auc_score

import fmzoo
from fmzoo.analysis.scoring import EventRanker
from fmzoo.cli import main
from fmzoo.demo import GENRES, generate_play_log
from fmzoo.pipeline.examples import unnest_columns
from fmzoo.serving import Client
from fmzoo.serving.saved_model import SavedModel
from fmzoo.serving.server import serve
from fmzoo.tables.batching import combine_batches
from fmzoo.tables.catalog import Catalog
from serving_support import build_predict_request, open_stub, send_rest_request
from support import ROOT, HtmlPage, run_python

ALL_PLAYS, TRACKS = generate_play_log(6000)
ALL_PLAYS["device"] = np.random.default_rng(0).choice(["phone", "car"], len(ALL_PLAYS))
COLD_TRACKS = [f"{genre}-{number}" for genre in GENRES for number in (5, 15, 25)]
WARM_PLAYS = ALL_PLAYS[~ALL_PLAYS.track.isin(COLD_TRACKS)]
PLAYS, TEST = WARM_PLAYS[:4800], WARM_PLAYS[4800:]
TRACKS = TRACKS.assign(title="<b>" + TRACKS.track, tags=np.resize(["live|long", "", "long"], len(TRACKS)))
USERS = pd.DataFrame({"user": sorted(set(PLAYS.user))[5:]}).assign(age=lambda users: np.arange(len(users)) % 7 + 0.5)
QUERIES = pd.DataFrame({"user": [*PLAYS.user.unique()[:4], "unknown"], "device": ["car", "", "phone", "car", "car"]})
FAST_OPTIONS = {"user": "user", "item": "track", "dim": 16, "temperature": 0.25, "epochs": 8}


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    """A run with the defaults, its report, its export's copy, and its validation rows with the Trainer's artifact."""
    directory, export = tmp_path_factory.mktemp("plays"), tmp_path_factory.mktemp("export") / "1"
    TRACKS.to_csv(directory / "tracks.csv", index=False)
    USERS.to_parquet(directory / "users.parquet")
    join = [directory / "tracks.csv", directory / "users.parquet"]
    run = fmzoo.train(PLAYS, user="user", item="track", join=join, out=directory / "run")
    page, [validation_file] = HtmlPage(run.report), run.out.glob("pipeline/ExampleGen/examples/*/Split-eval/*")
    held_out = unnest_columns(combine_batches(pq.read_table(validation_file)))
    shutil.copytree(run.saved_model, export)
    [artifact] = run.out.glob("pipeline/Trainer/model/*")
    artifact = shutil.copytree(artifact, export.parent.with_name("trainer-artifact"))
    shutil.rmtree(directory)
    return run, page, fmzoo.load(export), (held_out, artifact)


@pytest.fixture(scope="module")
def model(training_run):
    return training_run[2]


@pytest.fixture(scope="module")
def ports(model):
    with serve(model.path) as ports:
        yield ports


def rank_by_brute_force(model, queries, seen=PLAYS, items=TRACKS, key="track"):
    """Every query's unseen items, best first, from `predict` on explicitly joined rows."""
    pairs = queries.reset_index(names="query").merge(USERS, how="left").merge(items, how="cross")
    pairs = pairs.assign(prediction=model.predict(pairs))
    is_seen = pd.MultiIndex.from_frame(pairs[["user", key]]).isin(pd.MultiIndex.from_frame(seen[["user", key]]))
    return pairs[~is_seen].sort_values(["query", "prediction"], ascending=[True, False], kind="stable")


def assert_lists_equal(items, scores, ranked, key="track"):
    """Tied items may come in any order, so each item's own prediction is compared."""
    for query, row_items, row_scores in zip(sorted(set(ranked["query"])), items, scores, strict=True):
        expected = ranked[ranked["query"] == query].astype({key: str}).set_index(key).prediction
        np.testing.assert_allclose(row_scores, expected[: len(row_scores)], atol=1e-5)
        np.testing.assert_allclose(row_scores, expected[list(row_items)], atol=1e-5)
        assert len(set(row_items)) == len(row_items)


def assert_frame_is_ranked(frame, ranked, top, key="track"):
    assert frame["rank"].tolist() == list(range(1, top + 1)) * ranked["query"].nunique()
    assert_lists_equal(*(frame[name].to_numpy().reshape(-1, top) for name in (key, "prediction")), ranked, key)


def get_genres(tracks):
    return pd.Series(tracks).str.split("-").str[0]


def test_the_run_beats_popularity_and_reports_it(training_run):
    run, page, *_ = training_run
    assert run.metrics["recall@10"] > 3 * run.metrics["baseline"]["recall@10"] > 0
    assert run.verdict.checks[0].rule == "better than popularity"
    assert run.verdict.checks[1].rule.startswith("no worse than before the refit")
    best = max(run.fit["trials"], key=lambda trial: trial["ndcg@50"])
    assert all(run.fit[name] == best[name] for name in ("dim", "temperature", "epochs"))
    assert all(len({trial[name] for trial in run.fit["trials"]}) > 1 for name in ("dim", "temperature", "epochs"))
    assert all(
        text in page.text for text in ["popularity", "known user", "known track", "Example recommendations", "<b>"]
    )
    assert "b" not in page.tags


def test_held_out_events_are_learned_only_after_validation(training_run, model):
    run, _, _, (held_out, artifact) = training_run
    ranker = EventRanker(
        held_out, model.declaration, Catalog(artifact / "catalog", model.declaration), is_validation=True
    )
    metrics = ranker.rank_events(SavedModel(artifact / "validated"), 50).compute_metrics(50)
    assert metrics["ndcg@50"] == pytest.approx(max(trial["ndcg@50"] for trial in run.fit["trials"]), abs=5e-4)
    assert metrics["mrr"] == pytest.approx(run.metrics["mrr"])
    assert ranker.rank_events(model.saved_model, 50).compute_metrics(50)["ndcg@50"] > metrics["ndcg@50"] + 0.01


def test_evaluate_equals_brute_force_and_scikit_learn(model):
    events = TEST[:150].drop_duplicates()
    queries = events[["user", "device"]].drop_duplicates(ignore_index=True)
    ranked = rank_by_brute_force(model, queries).merge(events, how="left", indicator="match")
    lists = [rows for _, rows in ranked.assign(hit=ranked.match == "both").groupby("query") if rows.hit.any()]
    actual = model.evaluate(pd.concat([events, events[:20], PLAYS[:20]]), top=20)
    assert actual["rows"] == sum(rows.hit.sum() for rows in lists)
    assert actual["recall@20"] == pytest.approx(np.mean([rows.hit[:20].sum() / rows.hit.sum() for rows in lists]))
    assert actual["ndcg@20"] == pytest.approx(
        np.mean([ndcg_score([rows.hit], [rows.prediction], k=20) for rows in lists])
    )
    assert actual["mrr"] == pytest.approx(np.mean([1 / (1 + rows.hit.argmax()) for rows in lists]), abs=1e-4)
    assert actual["coverage@20"] == pytest.approx(
        len({t for rows in lists for t in rows.track[:20]}) / len(TRACKS), abs=0.01
    )
    assert actual["baseline"].keys() == actual.keys() - {"rows", "baseline"}


def test_predict_by_key_equals_the_joined_prediction(model, ports):
    rows = pd.concat([TEST[:20], QUERIES.assign(track=[*COLD_TRACKS[:2], "unknown", "", " pop-1 "])])
    joined = rows.assign(track=rows.track.str.strip()).merge(TRACKS, how="left").merge(USERS, how="left")
    expected = model.predict(joined)
    with Client(f"127.0.0.1:{ports.grpc}") as client:
        results = [
            client.predict_by_key(rows),
            model.predict_by_key(rows),
            model.predict(rows),
            model.explain(rows).score,
        ]
    _, body = send_rest_request(ports, ":predict", {"signature_name": "predict_by_key", "inputs": rows.to_dict("list")})
    for actual in [*results, body["outputs"]["prediction"]]:
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_given_side_table_wins_over_the_stored_one(model):
    tracks, rows = TRACKS.assign(genre="opera"), TEST[:20]
    expected = model.predict(rows.merge(tracks, how="left").merge(USERS, how="left"))
    np.testing.assert_allclose(model.predict(rows, join=tracks), expected, atol=1e-5)
    assert np.abs(expected - model.predict(rows)).max() > 0.1
    assert_frame_is_ranked(model.recommend(QUERIES, join=tracks), rank_by_brute_force(model, QUERIES, items=tracks), 10)


def test_recommend_equals_brute_force_over_every_interface(model, ports):
    ranked = rank_by_brute_force(model, QUERIES)
    with open_stub(ports.grpc) as stub:
        outputs = stub.Predict(build_predict_request(QUERIES.to_dict("list"), "recommend")).outputs
    assert_lists_equal(tf.make_ndarray(outputs["items"]).astype(str), tf.make_ndarray(outputs["scores"]), ranked)
    _, body = send_rest_request(
        ports, ":predict", {"signature_name": "recommend", "instances": QUERIES.to_dict("records")}
    )
    assert_lists_equal(*([row[name] for row in body["predictions"]] for name in ("items", "scores")), ranked)
    with Client(f"127.0.0.1:{ports.grpc}") as client:
        assert_frame_is_ranked(client.recommend(QUERIES, top=7), ranked, 7)
    assert_frame_is_ranked(model.recommend(QUERIES), ranked, 10)
    assert_frame_is_ranked(model.recommend(QUERIES, top=120), ranked, 120)
    assert_frame_is_ranked(
        model.recommend(QUERIES, include_seen=True), rank_by_brute_force(model, QUERIES, PLAYS[:0]), 10
    )


def test_an_omitted_context_column_is_missing(model):
    users, ranked = QUERIES.user.tolist(), rank_by_brute_force(model, QUERIES.assign(device=""))
    assert_frame_is_ranked(model.recommend(users), ranked, 10)
    assert_frame_is_ranked(model.recommend(users, TRACKS.track), ranked, 10)
    # TF Serving feeds the default as it is stored, with one row.
    default = tf.make_ndarray(model.saved_model.signatures["recommend"].defaults["device"])
    outputs = model.saved_model.run({"user": np.array(users, object), "device": default}, "recommend")
    assert_lists_equal(outputs["items"].astype(str), outputs["scores"], ranked)


def test_an_unknown_user_gets_popular_items_and_a_history_personal_ones(model, ports):
    assert model.recommend(["unknown"]).track.isin(PLAYS.track.value_counts().index[:40]).mean() >= 0.8
    histories = [[f"{genre}-1", f"{genre}-2", "unknown"] for genre in GENRES]
    with Client(f"127.0.0.1:{ports.grpc}") as client:
        lists = client.recommend_from_history(histories)
    pd.testing.assert_frame_equal(lists, model.recommend_from_history(histories))
    pd.testing.assert_frame_equal(lists, model.recommend_from_history(lists.history.unique()))
    assert (get_genres(lists.track) == get_genres(lists.history)).mean() > 0.9
    assert not any(track in history.split("|") for track, history in zip(lists.track, lists.history, strict=True))
    assert model.recommend_from_history(["unknown"]).track.tolist() == model.recommend(["unknown"]).track.tolist()


def test_items_without_events_rank_far_above_chance_by_their_features(model):
    users = USERS.user[::10]
    is_in_genre = get_genres(users).to_numpy()[:, None] == get_genres(COLD_TRACKS).to_numpy()
    assert (
        roc_auc_score(is_in_genre.ravel(), model.rank(users.to_frame().assign(device="car"), COLD_TRACKS).ravel())
        > 0.95
    )
    top = model.recommend(users, top=50)  # Of 400 tracks, so chance would list an eighth of them.
    cold = top[top.track.isin(COLD_TRACKS)]
    assert (get_genres(cold.user) == get_genres(cold.track)).sum() > 0.7 * is_in_genre.sum()


def test_similar_items_and_exported_vectors_agree_with_the_scores(model, ports, tmp_path):
    assert main(["embeddings", str(model.path), "--towers", str(tmp_path)]) == 0
    users, items = (pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("users", "items"))
    user_vectors, item_vectors = np.stack(users.vector[:9]), np.stack(items.vector)
    rows = users[:9][["user"]].assign(device="")
    with Client(f"127.0.0.1:{ports.grpc}") as client:
        scores = client.rank(rows.merge(USERS, how="left"), items[["track"]].merge(TRACKS))
        similar = client.similar([items.track[0], "unknown"], top=5)
    np.testing.assert_allclose(user_vectors @ item_vectors.T, scores, atol=1e-4)
    cosines = item_vectors[1:, :-2] @ item_vectors[0, :-2]
    assert similar.similar_track.tolist() == items.track[1 + np.argsort(-cosines)[:5]].tolist()
    np.testing.assert_allclose(similar.prediction, -np.sort(-cosines)[:5], atol=1e-5)


def test_the_commands_need_only_keys(model, write, capfd):
    def run_command(*arguments):
        assert main([arguments[0], str(model.path), *map(str, arguments[1:])]) == 0
        return capfd.readouterr().out

    output = run_command("recommend", "--users", write(QUERIES.to_csv(index=False)), "--top", 3)
    assert_frame_is_ranked(pd.read_csv(io.StringIO(output)), rank_by_brute_force(model, QUERIES), 3)
    output = run_command("similar", "--items", write("track\njazz-1\n"))
    assert get_genres(pd.read_csv(io.StringIO(output)).similar_track).tolist() == ["jazz"] * 10
    assert json.loads(run_command("evaluate", write(TEST.to_csv(index=False)), "--json")) == model.evaluate(TEST)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.recommend(TRACKS), "no column 'user'"),
        (lambda model: model.recommend(["a"], top=0), "at least 1"),
        (lambda model: model.similar(["a"], top=101), "at most 100"),
        (lambda model: model.evaluate(TEST.assign(track=None)), "is not a key"),
        (lambda model: model.evaluate(TEST[:0]), "no rows"),
        (lambda model: model.evaluate(PLAYS), "include_seen=True"),
        (lambda model: model.recommend(["absent.csv"]), "does not exist"),
    ],
)
def test_invalid_requests_are_rejected(model, call, message):
    with pytest.raises(fmzoo.InputError, match=message):
        call(model)


def test_the_cpp_loader_runs_each_signature(model):
    inputs = QUERIES.assign(track=[*COLD_TRACKS[:4], "unknown"], history="pop-1|pop-2").to_dict("list")
    outputs = {"predict_by_key": "prediction"} | dict.fromkeys(
        ["recommend", "recommend_from_history", "similar"], "scores"
    )
    requests = [{"signature": name, "output": output, "inputs": inputs} for name, output in outputs.items()]
    result = run_python(ROOT / "tests/integration/serving/cpp_loader.py", model.path, input=json.dumps(requests))
    assert result.returncode == 0, result.stderr
    for (name, output), actual in zip(outputs.items(), json.loads(result.stdout)[0], strict=True):
        arrays = {key: np.array(inputs[key], object) for key in model.saved_model.signatures[name].inputs}
        np.testing.assert_allclose(actual, model.saved_model.run(arrays, name)[output].ravel(), atol=1e-5)


@pytest.mark.slow
def test_a_model_of_noise_is_not_pushed_and_compare_shows_why(tmp_path):
    rng = np.random.default_rng(0)
    noise = pd.DataFrame({"user": rng.integers(500, size=5000), "track": (200 * rng.random(5000) ** 3).astype(int)})
    run = fmzoo.train(noise, out=tmp_path, refit=False, **FAST_OPTIONS)
    assert [(check.rule, check.passed) for check in run.verdict.checks] == [("better than popularity", False)]
    table = fmzoo.compare(noise, user="user", item="track", out=tmp_path)
    assert sorted(table.index) == ["popularity", "twotower"]
    assert table.loc["popularity", "ndcg@10"] == pytest.approx(run.metrics["baseline"]["ndcg@10"])
    assert table.loc["twotower", "ndcg@10"] < 1.1 * table.loc["popularity", "ndcg@10"]


@pytest.mark.slow
def test_retraining_by_time_gates_and_warm_starts(tmp_path):
    plays = WARM_PLAYS[["user", "track"]].assign(at=1.7e9 + 600 * np.arange(len(WARM_PLAYS)), played=1)
    # These users appear only among the latest events, which are held out.
    old, new = plays[:4000].copy(), plays[4000:].assign(user=lambda rows: rows.user.str.replace("fan-1", "new-"))
    old.loc[old.index[-3:], ["user", "track"]] = [["late", f"folk-{number}"] for number in range(3)]
    first = fmzoo.train(old, label="played", time="at", out=tmp_path, **FAST_OPTIONS | {"dim": None})
    assert "new user" in HtmlPage(first.report).text
    assert (get_genres(fmzoo.load(tmp_path).recommend(["late"]).track) == "folk").mean() >= 0.8

    worse = fmzoo.train(old, out=tmp_path, dim=1, epochs=1, temperature=1, refit=False)
    assert not worse.pushed
    assert worse.verdict.checks[0].rule == f"no worse than version 1 ({first.metrics['ndcg@10']:.4f})"

    warm = fmzoo.train(new.drop(columns="played"), out=tmp_path, warm_start=True)
    assert (warm.version, warm.fit["dim"], len(warm.fit["trials"])) == (2, first.fit["dim"], 1)
    lists = fmzoo.load(tmp_path).recommend(["late", "jazz-fan-1", "jazz-new-2", "pop-fan-3"])
    assert (get_genres(lists.track) == np.repeat(["folk", "jazz", "jazz", "pop"], 10)).mean() >= 0.8
    assert lists.merge(pd.concat([old, new]), on=["user", "track"]).empty


@pytest.mark.slow
def test_repeats_and_weights_count_and_seen_items_can_be_listed(tmp_path):
    repeats = pd.DataFrame({"user": "repeater", "track": ["soul-3"] * 40 + ["punk-3", "punk-4"], "plays": 1})
    weighted = pd.DataFrame({"user": "weigher", "track": ["punk-3", "soul-3", "soul-4"], "plays": [40, 1, 1]})
    plays = pd.concat([PLAYS[["user", "track"]].assign(plays=1), repeats, weighted])
    fmzoo.train(plays, weight="plays", include_seen=True, refit=False, out=tmp_path, **FAST_OPTIONS)
    model = fmzoo.load(tmp_path)
    lists = model.recommend(["repeater", "weigher"])
    # By distinct items, the other genre is each user's favorite.
    assert (get_genres(lists.track) == np.repeat(["soul", "punk"], 10)).groupby(lists.user).mean().min() >= 0.5
    assert "soul-3" in lists.track[:10].tolist()
    assert "soul-3" not in model.recommend(["repeater"], include_seen=False).track.tolist()


@pytest.mark.slow
def test_an_export_of_weights_only_holds_no_tables(tmp_path):
    """Its validation events are all repeats, which leaves none to rank."""
    run = fmzoo.train(
        PLAYS,
        valid=PLAYS[:300],
        join=TRACKS[["track", "genre", "title"]],
        weights_only=True,
        out=tmp_path,
        **FAST_OPTIONS,
    )
    assert run.metrics["rows"] == 0
    assert "include_seen=True" in run.warnings[0]
    assert not any(b"<b>jazz-1" in path.read_bytes() for path in (run.saved_model / "variables").iterdir())
    assert not (run.saved_model / "assets.extra/tables").exists()
    model = fmzoo.load(tmp_path)
    assert not model.saved_model.signatures.keys() & {"recommend", "similar", "predict_by_key"}
    lists = model.recommend(QUERIES[:1], TRACKS, exclude=PLAYS[["user", "track"]])
    assert (get_genres(lists.track) == get_genres(lists.user)).mean() >= 0.8
    for call in (lambda: model.recommend(QUERIES), lambda: model.similar(["a"]), lambda: model.evaluate(TEST)):
        with pytest.raises(fmzoo.InputError, match=r"catalog|weights_only"):
            call()


@pytest.mark.slow
def test_a_labelled_model_is_served_by_key(tmp_path):
    """Integer keys, a chain of side tables on an ignored key, and one on a date."""
    rng, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=20).strftime("%Y-%m-%d")
    movies = pd.DataFrame({"movie": range(60), "studio": [f"s{number % 6}" for number in range(60)]})
    studios = pd.DataFrame({"studio": [f"s{number}" for number in range(6)], "budget": np.arange(6) + 0.5})
    weather = pd.DataFrame({"day": days, "sky": rng.choice(["sun", "rain"], 20)})
    rows = pd.DataFrame(
        {"user": rng.integers(99, size=3000), "movie": rng.integers(55, size=3000), "day": rng.choice(days, 3000)}
    )
    rows["liked"] = (rng.logistic(size=3000) < 3 * (rows.user % 2 - 0.5) * (rows.movie % 6 - 2.5)).astype(int)
    rows["visit"], train, test = np.arange(3000) // 8, slice(2500), slice(2500, None)
    options = {
        "label": "liked",
        "user": "user",
        "item": "movie",
        "ignore": ["studio", "visit"],
        "epochs": 8,
        "l2": 0.01,
        "target_statistics": True,
    }
    run = fmzoo.train(rows[train], join=[movies, studios, weather], group="visit", out=tmp_path / "run", **options)
    assert run.metrics["baseline"].keys() == {"gauc", "ndcg@10"} < run.metrics.keys()
    model, joined = (
        fmzoo.load(run.out),
        rows[test].merge(movies, how="left").merge(studios, how="left").merge(weather, how="left"),
    )
    expected = model.predict(joined)
    np.testing.assert_allclose([model.predict(rows[test]), model.predict_by_key(rows[test])], [expected] * 2, atol=1e-5)

    for group, metrics in {
        "visit": model.evaluate(rows[test]),
        "user": model.evaluate(rows[test], group="user"),
    }.items():
        groups = [part for _, part in joined.assign(score=expected).groupby(group) if part.liked.nunique() == 2]
        aucs = [roc_auc_score(part.liked, part.score) for part in groups]
        assert metrics["gauc"] == pytest.approx(np.average(aucs, weights=list(map(len, groups))), abs=1e-3)
        assert metrics["gauc"] > 0.8 > 0.6 > metrics["baseline"]["gauc"]

    queries = pd.DataFrame({"user": [3, 4, 1000], "day": days[:3]})
    pairs = queries.reset_index(names="query").merge(movies[["movie"]], how="cross")
    ranked = pairs.assign(prediction=model.predict(pairs)).merge(
        rows[train][["user", "movie"]].drop_duplicates(), how="left", indicator="match"
    )
    ranked = ranked[ranked.match == "left_only"].sort_values(["query", "prediction"], ascending=[True, False])
    with serve(run.out) as ports:
        _, body = send_rest_request(
            ports, ":predict", {"signature_name": "recommend", "inputs": queries.to_dict("list")}
        )
    items, scores = (np.array(body["outputs"][name]) for name in ("items", "scores"))
    assert_lists_equal(items[:, :20], scores[:, :20], ranked, "movie")
    assert (items != "").sum(axis=1).tolist() == ranked.groupby("query").size().tolist()
    assert_frame_is_ranked(model.recommend(queries, movies).astype({"movie": str}), ranked, 10, "movie")
    with pytest.raises(fmzoo.InputError, match="without a label"):
        model.similar([1])
