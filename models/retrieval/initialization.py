"""Spectral initialization of the items' embeddings, which saves several epochs on a sparse log."""

import numpy as np
from scipy.sparse import csr_array

ITERATIONS = 4
ELEMENT_SCALE = 0.1  # The root mean square of an embedding's elements.


def compute_spectral_embeddings(weights: csr_array, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Returns an embedding of one length for each column of `weights`, `(users, items)`, or zeros for an empty one.

    Their directions are the leading right singular vectors of the degree-normalized matrix, by subspace iteration.
    """
    matrix = (weights > 0).astype(np.float32)
    user_degrees, item_degrees = np.diff(matrix.indptr), np.bincount(matrix.indices)
    matrix.data /= np.sqrt(np.repeat(user_degrees, user_degrees) * item_degrees[matrix.indices].astype(np.float32))
    vectors = rng.standard_normal((matrix.shape[1], dim), np.float32)
    for _ in range(ITERATIONS):
        vectors = matrix.T @ (matrix @ vectors)
        # Orthonormalizes through the Gram matrix, which is several times as fast as a QR decomposition.
        eigenvalues, eigenvectors = np.linalg.eigh((vectors.T @ vectors).astype(float))
        eigenvalues = np.maximum(eigenvalues, 1e-5 * eigenvalues.max())
        vectors = vectors @ (eigenvectors / np.sqrt(eigenvalues)).astype(np.float32)
    vectors *= eigenvalues**0.25  # The singular values.
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors * (ELEMENT_SCALE * dim**0.5 / np.maximum(norms, 1e-12))
