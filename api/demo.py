"""`fmzoo demo`: trains, serves and queries a click model and a recommender, on generated logs."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fmzoo.logs import redirect_logs
from fmzoo.summaries import describe_run
from fmzoo.workflows import train

if TYPE_CHECKING:
    import pandas as pd

REQUEST_COLUMNS = {
    "user": ["u1", "u2", "a newcomer", "u1"],
    "item": ["i7", "i7", "i7", "i3"],
    "device": ["phone", "phone", "", "laptop"],
    "tags": ["music|news", "music|news", "music|news", ""],
    "price": [9.5, 9.5, 9.5, np.nan],
}

RECOMMENDER_DIRECTORY = "recommender"
GENRES = ["blues", "folk", "jazz", "metal", "opera", "pop", "punk", "soul"]


def click_log(rows: int = 20_000, seed: int = 0) -> "pd.DataFrame":
    """Generates a click log of 100 users and 50 items.

    A click's logit is the dot product of the user's and the item's latent factors, plus terms for the price and the
    device.

    Args:
        rows: The number of rows.
        seed: The random seed.

    Returns:
        The columns `user`, `item`, `device`, `tags` (a list such as `music|news`), `price` and `click` (0 or 1).
    """
    import pandas as pd

    rng = np.random.default_rng(seed)
    user_factors, item_factors = rng.normal(size=(100, 2)), rng.normal(size=(50, 2))
    topics = ["music", "news", "sport", "travel", "food"]
    tags = np.array(["|".join(rng.choice(topics, rng.integers(1, 4), replace=False)) for _ in item_factors])
    users, items = rng.integers(len(user_factors), size=rows), rng.integers(len(item_factors), size=rows)
    devices = rng.choice(["phone", "laptop", "tablet"], rows)
    prices = rng.lognormal(2, 0.7, rows).round(2)
    logits = 1.5 * (user_factors[users] * item_factors[items]).sum(axis=1) - np.log(prices) + (devices == "phone") + 0.5
    return pd.DataFrame(
        {
            "user": np.char.add("u", users.astype(str)),
            "item": np.char.add("i", items.astype(str)),
            "device": devices,
            "tags": tags[items],
            "price": prices,
            "click": (rng.logistic(size=rows) < logits).astype(int),
        }
    )


def generate_play_log(rows: int = 5000, seed: int = 0) -> tuple["pd.DataFrame", "pd.DataFrame"]:
    """Generates the plays of 400 users, each of whom mostly plays one of `GENRES`, and a table of 400 tracks.

    Args:
        rows: The number of plays.
        seed: The random seed.

    Returns:
        The plays, with the columns `user` and `track`, and the tracks, with `track` and `genre`. Their names, such
        as `jazz-fan-3` and `jazz-7`, show the genre.
    """
    import pandas as pd

    rng, genres, numbers = np.random.default_rng(seed), np.array(GENRES), np.arange(50)
    user_genres = rng.integers(len(genres), size=rows)
    track_genres = np.where(rng.random(rows) < 0.9, user_genres, rng.integers(len(genres), size=rows))
    track_numbers = (len(numbers) * rng.random(rows) ** 2).astype(int)  # A low number is a hit.
    plays = {
        "user": [f"{genre}-fan-{rng.choice(numbers)}" for genre in genres[user_genres]],
        "track": [f"{genre}-{number}" for genre, number in zip(genres[track_genres], track_numbers, strict=True)],
    }
    tracks = [{"track": f"{genre}-{number}", "genre": genre} for genre in GENRES for number in numbers]
    return pd.DataFrame(plays), pd.DataFrame(tracks)


def train_and_query(output_directory: str | None, verbose: bool) -> None:
    """Trains a click model and a recommender, and prints each one's summary and its responses when it is served.

    The recommender's run is `RECOMMENDER_DIRECTORY` under the click model's. Without an `output_directory`, both are
    deleted afterwards. `verbose` shows the frameworks' logs.
    """
    import pandas as pd

    with tempfile.TemporaryDirectory(prefix="fmzoo-demo-") as temporary_directory:
        out, (plays, tracks) = Path(output_directory or Path(temporary_directory, "run")), generate_play_log()
        run = train(click_log(), label="click", item=["item", "tags", "price"], out=out, verbose=verbose)
        if run.is_chief:
            print(describe_run(run, show_paths=output_directory is not None))
            with redirect_logs(verbose=verbose):
                predictions = _predict_over_grpc(Path(run.saved_model))
            print("\nPredictions, fetched over gRPC with the tensorflow-serving-api stubs:")
            print(
                pd.DataFrame(REQUEST_COLUMNS).assign(prediction=predictions).to_string(index=False),
                end="\n\n",
                flush=True,
            )

        run = train(plays, user="user", item="track", join=tracks, out=out / RECOMMENDER_DIRECTORY, verbose=verbose)
        if run.is_chief:
            print(describe_run(run, show_paths=output_directory is not None))
            with redirect_logs(verbose=verbose):
                lists = _recommend_over_grpc(Path(run.saved_model))
            print("\nRecommendations, fetched over gRPC with fmzoo's client:")
            print(*(f"{request}: {', '.join(tracks)}" for request, tracks in lists.items()), sep="\n")


def _recommend_over_grpc(version_directory: Path) -> dict[str, list[str]]:
    """Serves the version on a local port, and returns five tracks for each of a few requests, by its description."""
    from fmzoo.serving import Client
    from fmzoo.serving.server import serve

    with serve(version_directory) as ports, Client(f"127.0.0.1:{ports.grpc}") as client:
        frames = {
            "for jazz-fan-3": client.recommend(["jazz-fan-3"], top=5),
            "for an unknown user": client.recommend(["a newcomer"], top=5),
            "for a new user who played punk-1 and punk-7": client.recommend_from_history(["punk-1", "punk-7"], top=5),
            "similar to opera-2": client.similar(["opera-2"], top=5),
        }
    return {request: frame.iloc[:, 2].tolist() for request, frame in frames.items()}


def _predict_over_grpc(version_directory: Path) -> list[float]:
    """Serves the version on a local port, and returns its predictions for `REQUEST_COLUMNS`."""
    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    from fmzoo.serving.server import serve

    request = predict_pb2.PredictRequest(model_spec={"name": "fmzoo"})
    for name, values in REQUEST_COLUMNS.items():
        request.inputs[name].CopyFrom(tf.make_tensor_proto(values))
    with (
        serve(version_directory) as ports,
        grpc.insecure_channel(f"127.0.0.1:{ports.grpc}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        response = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60)
    return list(response.outputs["prediction"].float_val)
