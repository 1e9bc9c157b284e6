"""Retrieval with a history, on a log in which only the order of a user's items tells the next one."""

import json

import numpy as np
import pandas as pd
import pytest

import fmzoo
from fmzoo.serving import Client
from fmzoo.serving.server import serve
from support import ROOT, run_python

USER_COUNT, ITEM_COUNT, STEP_COUNT = 600, 300, 19
OPTIONS = {"user": "user", "item": "item", "time": "step", "dim": 32, "temperature": 0.1, "epochs": 6}
SUCCESSORS = np.roll(np.arange(ITEM_COUNT), -1)


def make_log():
    """Every other item is random, and the one after it is its successor. The last step is such a one."""
    items = np.random.default_rng(0).integers(ITEM_COUNT, size=(USER_COUNT, STEP_COUNT + 1))
    items[:, 1::2] = SUCCESSORS[items[:, ::2]]
    users, steps = np.indices(items.shape)
    return pd.DataFrame({"user": users.ravel(), "item": items.ravel(), "step": steps.ravel()})


LOG = make_log()
TRAIN, TEST = LOG[LOG.step < STEP_COUNT], LOG[LOG.step == STEP_COUNT]
USERS = TEST[["user", "step"]][:50]
HISTORIES = TRAIN.groupby("user")["item"].agg(lambda items: "|".join(map(str, items)))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fmzoo.train(TRAIN, **OPTIONS, history=20, out=tmp_path_factory.mktemp("sequences"))


@pytest.fixture(scope="module")
def model(run):
    return fmzoo.load(run.out)


def test_the_ordered_tower_finds_the_next_item(run, model):
    assert run.fit["refit"]
    assert model.evaluate(TEST, top=1)["recall@1"] > 0.9


@pytest.mark.slow
def test_the_pooled_tower_does_not_find_the_next_item(tmp_path):
    run = fmzoo.train(TRAIN, **OPTIONS, force=True, out=tmp_path)
    assert fmzoo.load(run.out).evaluate(TEST, top=1)["recall@1"] < 0.4


def test_stored_and_sent_histories_give_the_same_lists_offline_and_served(run, model):
    sent_users, expected = USERS.assign(history=USERS.user.map(HISTORIES)), model.recommend(USERS)
    with serve(run.out) as ports, Client(f"127.0.0.1:{ports.grpc}") as client:
        results = [client.recommend(USERS), client.recommend(sent_users)]
    for lists in [*results, *(model.recommend(users, np.arange(ITEM_COUNT)) for users in (USERS, sent_users))]:
        assert lists["item"].astype(str).tolist() == expected["item"].tolist()
        np.testing.assert_allclose(lists.prediction, expected.prediction, atol=1e-5)
    assert expected.astype({"item": int}).merge(TRAIN, on=["user", "item"]).empty


def test_a_new_session_gets_the_successor_of_its_last_item_and_none_of_its_own(model):
    sessions = pd.DataFrame({"history": ["10|11|70|71|200", "200|201|70|71|10", "unknown"], "step": 5})
    for lists in (model.recommend_from_history(sessions), model.recommend(sessions.assign(user="new"), np.arange(300))):
        items = lists["item"].astype(int).to_numpy().reshape(3, 10)
        assert items[:2, 0].tolist() == [201, 11]
        assert not {10, 11, 70, 71, 200} & {*items[0]}


def test_the_cpp_loader_runs_both_signatures(model):
    users = USERS[:2].astype({"user": str})
    inputs = users.to_dict("list")
    requests = [
        {"signature": "recommend", "output": "scores", "inputs": inputs | {"history": ["", ""]}},
        {"signature": "recommend_from_history", "output": "scores", "inputs": inputs | {"history": ["1|2", "3"]}},
    ]
    result = run_python(ROOT / "tests/integration/serving/cpp_loader.py", model.path, input=json.dumps(requests))
    expected = [
        model.recommend(users, top=100),
        model.recommend_from_history(users.assign(history=["1|2", "3"]), top=100),
    ]
    np.testing.assert_allclose(json.loads(result.stdout)[0], [lists.prediction for lists in expected], atol=1e-5)


@pytest.mark.slow
def test_a_warm_start_extends_the_stored_histories(run):
    new_rows = pd.concat([TEST, TEST.assign(item=TEST.user % ITEM_COUNT, step=STEP_COUNT + 1)])
    model = fmzoo.load(fmzoo.train(new_rows, warm_start=True, force=True, out=run.out).saved_model)
    histories = pd.concat([TRAIN, new_rows]).groupby("user")["item"].agg(lambda items: "|".join(map(str, items)))
    pd.testing.assert_frame_equal(
        model.recommend(USERS), model.recommend(USERS.assign(history=USERS.user.map(histories)))
    )
