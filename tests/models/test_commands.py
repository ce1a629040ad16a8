"""The CLI explains each type of model, and reports the probabilities that the user's pipeline gives for saved images.

Each `set_up_*` function saves a fitted model, and returns its overrides, the user's pipeline and the class names.
"""

import re

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from cfxlab.training.logistic import fit_logistic_regression
from tests.models.exports import save_onnx, save_transformers_model
from tests.models.networks import Net
from tests.support import read_records

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

CLASSES = ["1 red", "2 green", "3 blue"]
TRANSFORM_OVERRIDE = f"+model.preprocess.transform._target_={__name__}.create_transform"


def create_transform():
    steps = [transforms.Resize(37), transforms.CenterCrop(32), transforms.ToTensor(), transforms.Normalize(0.4, 0.2)]
    return transforms.Compose(steps)


def fit_layer(layer, predict, image_root):
    """Fit `layer` to the inputs that it receives when `predict` runs on each image. A single output means blue."""
    paths = sorted(image_root.glob("*/*"))
    features = []
    with layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        for path in paths:
            predict(Image.open(path))
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    if layer.out_features == 1:
        parameters = fit_logistic_regression(torch.cat(features), labels // 2, 2)
        weight, bias = (values[1:] - values[:1] for values in parameters)
    else:
        weight, bias = fit_logistic_regression(torch.cat(features), labels, 3)
    layer.load_state_dict({"weight": weight, "bias": bias})


def save_custom_model(net, model_dir):
    """Save the weights of `net`, and return the overrides that load it."""
    path = model_dir / "net.pt"
    torch.save(net.state_dict(), path)
    return [
        "model=custom",
        "model.network._target_=tests.models.networks.Net",
        f"model.checkpoint={path}",
        TRANSFORM_OVERRIDE,
    ]


def set_up_transformers_model(image_root, model_dir):
    model, processor = save_transformers_model(model_dir, id2label=dict(enumerate(CLASSES)))

    def predict(image):
        return model(**processor(image, return_tensors="pt")).logits.softmax(1)[0]

    fit_layer(model.classifier[1], predict, image_root)
    model.save_pretrained(model_dir)
    return [f"model.name={model_dir}"], predict, CLASSES


def set_up_onnx_model(image_root, model_dir):
    net = Net()
    transform = create_transform()
    fit_layer(net.fc, lambda image: net(transform(image)[None]), image_root)
    path = save_onnx(net, model_dir / "net.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(path)

    def predict(image):
        (logits,) = session.run(None, {"x": transform(image)[None].numpy()})
        return torch.from_numpy(logits).softmax(1)[0]

    return [f"model.name={path}", TRANSFORM_OVERRIDE], predict, CLASSES


def set_up_single_logit_model(image_root, model_dir):
    net = Net(classes=1)
    transform = create_transform()

    def predict(image):
        blue_probability = net(transform(image)[None]).sigmoid().item()
        return [1 - blue_probability, blue_probability]

    fit_layer(net.fc, predict, image_root)
    overrides = [*save_custom_model(net, model_dir), "+model.network.classes=1", "model.classes=[3 blue]"]
    return overrides, predict, ["no 3 blue", "3 blue"]


def set_up_grayscale_model(image_root, model_dir):
    net = Net(channels=1)
    transform = create_transform()

    def predict(image):
        return nn.functional.softmax(net(transform(image.convert("L"))[None]), 1)[0]

    fit_layer(net.fc, predict, image_root)
    return [*save_custom_model(net, model_dir), "+model.network.channels=1"], predict, CLASSES


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.preprocess.resize=[32,48]", "model.preprocess.color_mode=bgr", "model.preprocess.mean=0"],
        ["model.preprocess={size:[32,48],resize:32,squash:true,mean:[0.0],std:[1.0],color_mode:bgr}"],
    ],
)
def test_cli_preprocess_keys_set_shape_and_channel_order(cli, image_root, capsys, overrides):
    model = ["model=custom", "model.network._target_=tests.support.Colours", "model.classes=[3 blue,2 green,1 red]"]
    options = ["solver=screened", "limit=1", "distractors=2", "logger=none", "hydra.run.dir=run"]
    cli("+experiment=folder", f"dataset.root={image_root}", *model, *overrides, *options)
    (record,) = read_records("run")
    assert record["source"] == record["label"]
    assert re.search("squash to 32×48.*BGR", capsys.readouterr().err)


@pytest.mark.parametrize(
    "set_up_model",
    [
        pytest.param(set_up_transformers_model, marks=pytest.mark.slow),
        pytest.param(set_up_onnx_model, marks=pytest.mark.slow),
        set_up_single_logit_model,
        set_up_grayscale_model,
    ],
)
def test_cli_each_model_type_reports_user_pipeline_probabilities(cli, image_root, tmp_path, set_up_model):
    model_dir = tmp_path / "my model (v2)"
    model_dir.mkdir()
    with torch.no_grad():
        overrides, predict, classes = set_up_model(image_root, model_dir)
    overrides += ["aux=none", "limit=2", "distractors=3", "logger=none", "hydra.run.dir=run"]
    cli("+experiment=folder", f"dataset.root={image_root}", *overrides)
    records = [record for record in read_records("run") if record.get("regions")]
    assert len(records) == 2
    for record in records:
        images = [Image.open(image_root / record["query"]), Image.open(f"run/{record['counterfactual']}")]
        with torch.no_grad():
            expected = [float(predict(image)[classes.index(record["target"])]) for image in images]
        assert [record["probability"], record["regions"][-1]["probability"]] == pytest.approx(expected, abs=6e-5)
