"""fmzoo's layers in a Keras model of your own. Needs no TFX, and runs on every back end of Keras.

Usage: KERAS_BACKEND=jax python examples/layers.py
"""

import tempfile
from pathlib import Path

import keras
import numpy as np

from fmzoo.models import MLP, FieldEmbedding, FMLayer, Score

USERS, ITEMS, DIM, ROWS = 60, 40, 8, 8000

# A click depends on how well the user and the item match, and on the price.
rng = np.random.default_rng(0)
users, items, prices = rng.integers(USERS, size=ROWS), rng.integers(ITEMS, size=ROWS), rng.normal(size=(ROWS, 1))
match = np.sum(rng.normal(size=(USERS, 2))[users] * rng.normal(size=(ITEMS, 2))[items], axis=1)
clicks = (4 * match - prices[:, 0] > rng.logistic(size=ROWS)).astype("float32")
rows = {"ids": np.stack([users, items], axis=1), "price": prices.astype("float32")}

keras.utils.set_random_seed(0)
ids, price = keras.Input((2,), dtype="int32", name="ids"), keras.Input((1,), name="price")
weights, id_vectors = FieldEmbedding([USERS, ITEMS], DIM)(ids)
# Anything that gives a vector can be one more field.
price_vector = keras.layers.Reshape((1, DIM))(keras.layers.Dense(DIM)(price))
vectors = keras.layers.Concatenate(axis=1)([id_vectors, price_vector])
score = Score()([weights, FMLayer()(vectors), MLP([16])(vectors)])
model = keras.Model({"ids": ids, "price": price}, keras.layers.Activation("sigmoid")(score))

model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy", metrics=["auc"])
history = model.fit(rows, clicks, batch_size=256, epochs=5, validation_split=0.2, verbose=0)

with tempfile.TemporaryDirectory() as directory:
    model.save(Path(directory, "clicks.keras"))
    loaded = keras.saving.load_model(Path(directory, "clicks.keras"))
first = {name: column[:3] for name, column in rows.items()}
print("predictions after reloading:", loaded.predict(first, verbose=0)[:, 0].round(3))
print(f"validation AUC on {keras.backend.backend()}: {history.history['val_auc'][-1]:.3f}")
