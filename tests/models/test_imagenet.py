"""Directories named by WordNet id, as ImageNet's are, need no further key with an ImageNet model."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import cfxlab
from cfxlab.models.loading import sources
from cfxlab.training import prepare
from cfxlab.training.prepare import prepare_classifier
from tests.models.networks import load_test_classifier, open_dataset
from tests.support import Colours, read_metrics, read_records, read_report_cards

SYNSET_IDS = ["n01440764", "n02971356", "n03126707"]
CLASS_INDICES = [0, 478, 517]
JOB = [
    "+experiment=folder",
    "dataset.root=photos",
    "solver=greedy",
    "aux=none",
    "logger=none",
    "limit=3",
    "hydra.run.dir=run",
]


class ImageNetColors(Colours):
    """A model with 1,000 outputs that predicts tench for red, carton for green, and the crane machine for blue."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 1000)
        weight = torch.zeros(1000, 3)
        weight[CLASS_INDICES] = 4 * torch.eye(3)
        self.fc.load_state_dict({"weight": weight, "bias": 20 * weight.any(1).float()})


@pytest.fixture
def imagenet_root(image_root):
    for directory, synset_id in zip(sorted(image_root.iterdir()), SYNSET_IDS, strict=True):
        directory.rename(image_root / synset_id)
    return image_root


@pytest.fixture
def _replace_published_network(monkeypatch):
    preprocess = load_test_classifier(Colours()).preprocess
    monkeypatch.setattr(sources, "build_network", lambda *args, **kwargs: (ImageNetColors(), preprocess))


def test_prepare_classifier_nameless_model_takes_imagenet_names(imagenet_root):
    classifier = prepare_classifier(load_test_classifier(ImageNetColors()), *open_dataset(imagenet_root))
    assert [classifier.classes[index] for index in CLASS_INDICES] == ["tench", "carton", "crane"]


@pytest.mark.usefixtures("_replace_published_network")
@pytest.mark.parametrize(
    ("fit", "expected_classes"), [("null", {"tench", "crane"}), ("true", {"n01440764", "n03126707"})]
)
@pytest.mark.slow
def test_cli_imagenet_layout_reports_class_names(cli, imagenet_root, fit, expected_classes):
    cli(*JOB, f"model.fit={fit}", "target=carton")
    assert read_metrics("run")["accuracy"] == 1
    assert {record["source"] for record in read_records("run") if record["status"] == "flipped"} == expected_classes
    sentences = [sentence for _, sentence, _ in read_report_cards(Path("run"))]
    assert sentences and all("carton" in sentence for sentence in sentences)
    assert cfxlab.load_run("run")[0].card.source in ("tench", "carton", "crane")


@pytest.mark.usefixtures("imagenet_root", "_replace_published_network")
@pytest.mark.slow
def test_cli_imagenet_run_begun_with_default_fit_resumes(cli):
    with mock.patch.object(prepare, "adopt_imagenet_classes", lambda classifier, dataset: classifier):  # as cfxlab 0.4
        cli(*JOB)
    info = json.loads(Path("run/run.json").read_text())
    del info["true_classes"]
    Path("run/run.json").write_text(json.dumps(info))
    expected = read_records("run")
    for _ in range(2):  # the first resume stores `true_classes`
        Path("run/explanations.jsonl").write_text("")
        cli(*JOB)
        assert read_records("run") == expected
