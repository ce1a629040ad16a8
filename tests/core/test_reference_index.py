"""The lazy selection of targets and reference images, against an eager one that classifies every image first."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfxlab.core import reference_index
from cfxlab.core.reference_index import ReferenceIndex
from cfxlab.data.base import Dataset, Sample
from cfxlab.errors import UserError
from cfxlab.utils.cache import compute_hash

CLASSES = ["a", "b", "c", "d"]


class Scenario:
    """A dataset in which image n has the label `labels[n]`, and a model that predicts `predictions[n]` for it."""

    def __init__(self, labels, predictions):
        splits = ["test", "train", "train", "train"]
        self.samples = [Sample(str(n), label, splits[n % 4], digest=str(n)) for n, label in enumerate(labels)]
        self.predictions = dict(zip(self.samples, predictions, strict=True))
        self.classified = []
        self.index = ReferenceIndex(Dataset(CLASSES, self.samples), CLASSES, self.predict)

    def predict(self, samples):
        self.classified += samples
        return np.array([self.predictions[sample] for sample in samples])

    def select_lazily(self, query, rule="runner_up", count=3):
        """Return the target and the drawn images. The model ranks the other classes in the order of `CLASSES`."""
        (source,) = self.index.predict_classes([query])
        request = self.index.create_target_selector(rule, "all").create_request(query, source, lambda: -np.arange(4))
        if request.skip:
            return None
        return request.target, self.index.draw(query, request.target, count=count, pool="all", seed=1)

    def select_eagerly(self, query, count=3):
        predictions = self.predictions
        pool = sorted(self.samples, key=lambda sample: sample.split)
        labels = {sample: predictions[sample] if sample.label is None else sample.label for sample in pool}
        targets = sorted(
            {labels[sample] for sample in pool if labels[sample] == predictions[sample]} - {predictions[query]}
        )
        if not targets:
            return None
        target = query.label if query.label in targets else targets[0]
        candidates = [sample for sample in pool if labels[sample] == target]
        generator = np.random.default_rng(int(compute_hash(1, query.id), 16))
        shuffled = [candidates[index] for index in generator.permutation(len(candidates))]
        correct = [sample for sample in shuffled if predictions[sample] == target]
        return target, [sample for sample in shuffled[:count] if sample in correct] or correct[:1]


@given(st.lists(st.tuples(st.none() | st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=40), st.randoms())
def test_draw_any_query_order_matches_eager_selection(rows, random):
    scenario = Scenario(*zip(*rows, strict=True))
    for query in random.sample(scenario.samples, len(rows)):
        assert scenario.select_lazily(query) == scenario.select_eagerly(query)
    assert len(scenario.classified) == len(set(scenario.classified))


def test_index_large_dataset_classifies_few_images_and_notes_sampled_accuracy():
    labels = np.random.default_rng(0).integers(4, size=20_000).tolist()
    scenario = Scenario(labels, [(label + (n % 5 == 0)) % 4 for n, label in enumerate(labels)])
    for query in scenario.samples[:5]:
        assert scenario.select_lazily(query) == scenario.select_eagerly(query)
    assert len(scenario.classified) < 30

    metrics = scenario.index.compute_accuracy()
    assert metrics["accuracy_note"] == "A sample of 200 of the 5,000 test photos"
    assert len(scenario.classified) < 230
    assert metrics["accuracy_low"] < 0.8 < metrics["accuracy_high"]
    assert scenario.index.compute_accuracy(None) == {"accuracy": 0.8}


def test_index_rare_unlabeled_class_is_found_only_when_named(monkeypatch):
    monkeypatch.setattr(reference_index, "UNLABELED_BLOCK_SIZE", 10)
    scenario = Scenario([None] * 200, [n % 2 + 1 for n in range(200)])
    query = scenario.samples[0]
    rare_sample = max(scenario.samples, key=lambda sample: compute_hash(sample.id))
    scenario.predictions[rare_sample] = 0
    first_selection = scenario.select_lazily(query)
    assert first_selection[0] == 2
    assert len(scenario.classified) <= 11
    assert scenario.select_lazily(query, "a") == (0, [rare_sample])
    assert scenario.select_lazily(query) == first_selection  # although the rare class has been found since
    with pytest.raises(UserError, match="no example of it"):
        scenario.select_lazily(query, "d")
