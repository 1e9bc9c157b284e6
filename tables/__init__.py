"""From users' files and DataFrames to typed Arrow batches, on DuckDB and without TensorFlow."""
