"""Single-output and multi-label models are explained with the probabilities that they output."""

import pytest
import torch
from PIL import Image
from timm.data import ImageNetInfo
from torch import nn
from torchvision.transforms.functional import to_tensor

import cfxlab
from cfxlab.data.base import Dataset, Sample
from cfxlab.models.graph.cut import cut_classifier
from cfxlab.models.labels import (
    NO_CLASS,
    create_true_label_getter,
    find_label_index,
    find_matching_classes,
    match_labels,
)
from cfxlab.models.loading.architectures import get_imagenet_classes
from tests.models.networks import ForwardWrapper, Net, load_test_classifier
from tests.support import COLOR_JOB, Colours, read_metrics, read_records

OUTPUT_VARIANTS = {
    "logit": lambda net: net,
    "sigmoid": lambda net: nn.Sequential(net, nn.Sigmoid()),
    "in place": lambda net: ForwardWrapper(net, lambda net, x: {"p": net(x).sigmoid_()}),
    "squeezed": lambda net: ForwardWrapper(net, lambda net, x: torch.sigmoid(net(x)).squeeze()),
    "untraceable": lambda net: ForwardWrapper(net, lambda net, x: net(x).sigmoid(), traceable=False),
}


class MultiLabelColors(Colours):
    """A multi-label model that outputs one raw logit each for red, green and blue."""

    def forward(self, images):
        return 4 * super().forward(images) - 6


MULTI_LABEL_MODEL = f"model.network._target_={__name__}.MultiLabelColors"


@pytest.mark.parametrize("output_count", [1, 3])
@pytest.mark.parametrize("variant", OUTPUT_VARIANTS)
@torch.no_grad()
def test_classifier_single_label_becomes_two_classes(variant, output_count):
    net = Net(classes=output_count)
    images = torch.rand(4, 3, 32, 32)
    options = {"classes": ["cat", "dog", "ox"], "label": "ox"} if output_count == 3 else {"classes": ["ox"]}
    classifier = load_test_classifier(OUTPUT_VARIANTS[variant](net), **options)
    expected = net(images)[:, -1].sigmoid()
    cut = cut_classifier(classifier)
    assert classifier.classes == ["no ox", "ox"]
    for logits in (classifier(images), cut.head(cut.trunk(images))):
        torch.testing.assert_close(logits.softmax(1), torch.stack([1 - expected, expected], 1))


@torch.no_grad()
def test_classifier_saturated_sigmoid_recovers_logit():
    net = Net(classes=1)
    images = torch.rand(4, 3, 32, 32)
    net.fc.bias += 60
    classifier = load_test_classifier(nn.Sequential(net, nn.Sigmoid()))
    cut = cut_classifier(classifier)
    assert cut.layer is None  # the fast, traced cut
    for logits in (classifier(images), cut.head(cut.trunk(images))):
        torch.testing.assert_close(logits[:, 1:], net(images))


@torch.no_grad()
def test_classifier_logits_in_unit_interval_are_distinguished_from_probabilities():
    net = Net(classes=1)
    images = torch.rand(4, 3, 32, 32)
    net.fc.weight *= 0.01
    net.fc.bias.fill_(0.5)
    expected = net(images)[:, 0].sigmoid()
    for function in (lambda x: net(x).numpy()[:, 0], lambda x: (1 / (1 + (-net(x)).exp())).tolist()):
        torch.testing.assert_close(load_test_classifier(function)(images).softmax(1)[:, 1], expected)
    classifier = load_test_classifier(lambda x: net(x).clamp(0, 1), probabilities=False)
    torch.testing.assert_close(classifier(images).softmax(1)[:, 1], expected)


def test_explain_multi_label_model_selects_label_from_target(image_root):
    explainer = cfxlab.CellSwap(load_test_classifier(MultiLabelColors(), multi_label=True), image_root)
    query_path = image_root / "1 red/0.png"
    for target, expected_classes in [
        ("green", ("no 2 green", "2 green")),
        ("no 1 red", ("1 red", "no 1 red")),
        ("3 blue", ("no 3 blue", "3 blue")),
    ]:
        result = explainer.explain(query_path, target)
        assert (result.record["source"], result.record["target"], result.flipped) == (*expected_classes, True)
    with pytest.raises(cfxlab.UserError, match="Name the label"):
        explainer.explain(query_path)
    with pytest.raises(cfxlab.UserError, match="no label 'grene'"):
        explainer.explain(query_path, "grene")


def test_cli_model_label_explains_both_directions(cli, run_cli_expect_error, image_root):
    overrides = [*COLOR_JOB, f"dataset.root={image_root}", MULTI_LABEL_MODEL, "model.multi_label=true"]
    assert "Name the label" in run_cli_expect_error(*overrides)
    cli(*overrides, "model.label=2 green", "hydra.run.dir=run")
    assert {(record["label"], record["target"], record["status"]) for record in read_records("run")} == {
        ("1 red", "2 green", "flipped"),
        ("3 blue", "2 green", "flipped"),
        ("2 green", "no 2 green", "flipped"),
    }


@pytest.mark.slow
def test_cli_multi_label_csv_reports_sigmoid_probabilities(cli, run_cli_expect_error, image_root):
    rows = [
        f"{path.relative_to(image_root)},{','.join(str(int(path.parent.name[0] == digit)) for digit in '123')}"
        for path in sorted(image_root.glob("*/*"))
    ]
    Image.new("RGB", (32, 32), (130, 130, 60)).save(image_root / "both.png")
    label_path = image_root / "labels.csv"
    label_path.write_text("\n".join(["path,red,green,blue", "both.png,1,1,0", *rows]))
    overrides = ["+experiment=folder", *COLOR_JOB[2:], "aux=none", f"dataset.root={label_path}", "limit=4"]
    overrides += ["distractors=3", MULTI_LABEL_MODEL, "model.classes=[red,green,blue]"]
    assert "Set model.multi_label" in run_cli_expect_error(*overrides)
    cli(*overrides, "model.multi_label=true", "target=blue", "hydra.run.dir=run")
    attempted = [record for record in read_records("run") if record["status"] != "skipped"]
    assert attempted and read_metrics("run")["accuracy"] > 0.9
    for record in attempted:
        mean_blue = to_tensor(Image.open(f"run/{record['counterfactual']}"))[2].mean()
        expected = float(torch.sigmoid(16 * mean_blue - 6))
        assert record["regions"][-1]["probability"] == pytest.approx(expected, abs=1e-4)


def test_true_label_getter_model_classes_map_dataset_labels():
    dataset = Dataset(["cat", "goldfish"], [Sample("a", 0), Sample("b", 1), Sample("c", None)])

    def get_true_labels(*classes):
        return list(map(create_true_label_getter(classes, dataset), dataset.samples))

    assert get_true_labels("no cat", "cat") == [1, 0, NO_CLASS]
    assert get_true_labels("no ox", "ox") == [NO_CLASS] * 3
    assert get_true_labels("tench, Tinca tinca", "goldfish, Carassius auratus") == [NO_CLASS, 1, NO_CLASS]
    dataset.samples = [Sample(str(labels), None, labels=frozenset(labels)) for labels in ([0, 1], [1], [])]
    assert get_true_labels("no cat", "cat") == [1, 0, 0]


def test_true_label_getter_uncertain_label_has_no_class():
    sample = Sample("a", None, labels=frozenset(), uncertain_labels=frozenset({0}))
    dataset = Dataset(["Edema", "Mass"], [sample])
    assert create_true_label_getter(["no Edema", "Edema"], dataset)(sample) == NO_CLASS
    assert create_true_label_getter(["no Mass", "Mass"], dataset)(sample) == 0


def test_find_label_index_name_starting_with_no_prefers_exact_match():
    names = ["Finding", "No Finding", "Mass"]
    assert [find_label_index(name, names) for name in ("no finding", "no mass", "no no finding")] == [1, 2, 1]


@pytest.mark.parametrize("style", ["torchvision", "lemmas", "background", "ids and lemmas"])
def test_match_labels_imagenet_ids_match_all_classes_in_each_naming_style(style):
    info = ImageNetInfo()
    synset_ids = info.label_names()
    lemmas = info.label_descriptions()
    classes = {
        "torchvision": get_imagenet_classes(),
        "lemmas": lemmas,
        "background": ["background", *lemmas],
        "ids and lemmas": [" ".join(pair) for pair in zip(synset_ids, lemmas, strict=True)],
    }[style]
    assert match_labels(synset_ids, classes) == list(range(len(classes) - 1000, len(classes)))


def test_match_labels_ids_in_another_order_match_by_name():
    classes = get_imagenet_classes()[::-1]
    assert match_labels(["n02971356", "n01440764"], classes) == [classes.index("carton"), 999]
    assert match_labels(["n02085620-Chihuahua", "n99999999"], ["pug", "Chihuahua"]) == [1, None]
    assert match_labels(["n02012849", "n03126707"], ["crane", "tench"]) == [None, None]  # the bird and the machine
    assert match_labels(["tench", "carton"], ["n02971356", "n01440764"]) == [1, 0]


def test_find_matching_classes_accepts_id_or_name():
    assert find_matching_classes("n02971356", ["tench", "carton"]) == [1]
    assert find_matching_classes("carton", ["n01440764", "n02971356"]) == [1]
