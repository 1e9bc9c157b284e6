"""Gradient boosting factorization machines (GBFM): the model, and the boosting loop that fits it."""
