import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score, roc_auc_score

from fmzoo.analysis.metrics import ScoredExamples, compute_metrics
from fmzoo.analysis.model_validation import BaselineModel, validate_model
from fmzoo.core.config import GateConfig
from fmzoo.core.tasks import BINARY, REGRESSION, RETRIEVAL


@pytest.mark.parametrize("task", [BINARY, REGRESSION], ids=lambda task: task.name)
@given(seed=st.integers(0, 1000), top=st.integers(1, 12))
def test_gauc_and_ndcg_equal_scikit_learns(task, seed, top):
    rng = np.random.default_rng(seed)
    labels, groups = rng.integers(2 if task.is_binary else 6, size=120).astype(float), rng.integers(-1, 25, size=120)
    scores, weights = (labels + rng.normal(size=120)).round(), rng.uniform(0.5, 2, 120)
    actual = compute_metrics(task, labels, scores, weights, groups, -scores, top=top)

    masks = [groups == group for group in range(25) if (groups == group).sum() > 1 and labels[groups == group].any()]
    for metrics, signed_scores in [(actual, scores), (actual["baseline"], -scores)]:
        ndcgs = [ndcg_score([labels[mask]], [signed_scores[mask]], k=top) for mask in masks]
        assert metrics[f"ndcg@{top}"] == pytest.approx(
            np.average(ndcgs, weights=[weights[mask].mean() for mask in masks])
        )
    if task.is_binary:
        masks = [mask for mask in masks if not labels[mask].all()]
        aucs = [roc_auc_score(labels[mask], scores[mask], sample_weight=weights[mask]) for mask in masks]
        assert actual["gauc"] == pytest.approx(np.average(aucs, weights=[weights[mask].sum() for mask in masks]))
    assert ("gauc" in actual) == task.is_binary


@pytest.mark.parametrize("groups", [[0, 1, 2], [-1, -1, -1]])
def test_without_a_group_of_several_rows_the_metrics_are_undefined(groups):
    metrics = compute_metrics(BINARY, np.array([0, 1, 1]), np.zeros(3), None, np.array(groups))
    assert np.isnan([metrics["gauc"], metrics["ndcg@10"]]).all()


def test_the_gate_compares_ranks_with_popularity_and_with_the_last_model():
    rng = np.random.default_rng(0)
    popularity, good, poor = (rng.integers(size, size=600).astype(float) for size in (60, 15, 30))
    examples = ScoredExamples(np.ones(600), good, np.ones(600), np.arange(600), popularity)
    first = validate_model(RETRIEVAL, examples, None, GateConfig())
    assert first.passed

    def list_failures(ranks, baseline=None, **thresholds):
        result = validate_model(RETRIEVAL, examples._replace(scores=ranks), baseline, GateConfig(**thresholds))
        return [check.rule.split(" (")[0] for check in result.checks if not check.passed]

    baseline = BaselineModel(1, good, np.ones(600, bool), first.record)
    assert list_failures(rng.permutation(popularity)) == ["better than popularity"]
    assert list_failures(good, min_ndcg=0.9) == ["the threshold"]
    assert list_failures(poor) == list_failures(rng.permutation(good), baseline) == []
    assert list_failures(poor, baseline).count("no worse than version 1") == 2
