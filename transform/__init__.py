"""Preprocessing with TensorFlow Transform: from raw columns to the entries of a sparse one-hot vector."""
