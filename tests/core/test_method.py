"""Plug-ins that subclass `Method` directly, as the manual of release 0.4 shows."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cfxlab.core.conclusion import Conclusion, Scope
from cfxlab.core.declaration import Declaration
from cfxlab.core.method import DatasetMethod, Method, QueryMethod
from cfxlab.core.records import Record, Result
from cfxlab.core.runtime import Runtime
from cfxlab.core.settings import MethodSettings
from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.sources import as_dataset
from cfxlab.models.loading.classifiers import load_classifier
from cfxlab.utils.cache import Cache

PER_QUERY = Declaration(title="Per query")
PER_DATASET = Declaration(title="Per dataset", per_query=False)


class QueryPlugin(Method):
    declaration = PER_QUERY

    def explain(self, requests):
        return [Result(self.new_record(request, flipped=True)) for request in requests]


class DatasetPlugin(Method):
    declaration = PER_DATASET

    def examine(self, scope):
        return Conclusion(lead=f"{len(self.classifier.classes)} classes")


@pytest.fixture
def runtime(image_root, tmp_path):
    cache = Cache(tmp_path / "cache")
    return Runtime(dataset=prepare_dataset(as_dataset(image_root), cache), cache=cache, device=torch.device("cpu"))


@pytest.fixture
def settings(runtime):
    """Settings whose model predicts the color channel with the largest mean."""
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    return MethodSettings(model=load_classifier(network, classes=["red", "green", "blue"], preprocess={"size": 32}))


def test_direct_subclass_per_query_explains_queries(settings, runtime):
    assert QueryPlugin.__bases__ == (QueryMethod,)
    samples = runtime.dataset.split("test")[:2]
    results = QueryPlugin.create(settings, runtime).predict_step(samples)
    assert [(result.record.query, result.record.status) for result in results] == [
        (sample.id, "flipped") for sample in samples
    ]


def test_direct_subclass_not_per_query_examines_dataset(settings, runtime):
    assert DatasetPlugin.__bases__ == (DatasetMethod,)
    method = DatasetPlugin.create(settings, runtime)
    assert method.check(Scope()) == {}
    assert method.examine(Scope()).lead == "3 classes"
    assert not hasattr(method, "explain")


def test_indirect_subclass_with_abstract_base_and_mixin_keeps_precedence():
    class AbstractPlugin(Method[MethodSettings, Record]):
        batch_size = 3

    class Mixin:
        memory_advice = "unused"

    class Plugin(AbstractPlugin, Mixin):
        declaration = PER_QUERY

    assert not issubclass(AbstractPlugin, QueryMethod | DatasetMethod)
    assert Plugin.__mro__[:4] == (Plugin, AbstractPlugin, QueryMethod, Method)
    assert Plugin.batch_size == 3


@pytest.mark.slow
def test_direct_subclass_unpickled_in_new_process_keeps_its_base(settings, runtime):
    methods = [plugin(settings, runtime) for plugin in (QueryPlugin, DatasetPlugin)]
    script = """
import pickle, sys
from cfxlab.core.conclusion import Scope
query_method, dataset_method = (type(m).create(m.settings, m.runtime) for m in pickle.load(sys.stdin.buffer))
(result,) = query_method.predict_step(query_method.dataset.split("test")[:1])
print(result.record.status, dataset_method.check(Scope()), dataset_method.examine(Scope()).lead)
"""
    process = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(methods),
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        check=True,
    )
    assert process.stdout.decode().strip() == "flipped {} 3 classes"
