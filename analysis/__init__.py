"""Evaluation and use of trained models: metrics, validation, top-k retrieval, explanations and reports."""
