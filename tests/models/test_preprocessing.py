"""A classifier's preprocessing matches the user's pipeline, and guessed preprocessing is checked on the dataset."""

import json
from itertools import product

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torchvision import transforms
from torchvision.transforms.functional import to_tensor

import cfxlab
from cfxlab.data.images.preprocess import Preprocess, create_timm_preprocess, deserialize_preprocess
from cfxlab.models.networks.auxiliary import Dino
from cfxlab.models.networks.resampling import ResizeAndCrop, average_pool
from cfxlab.training.prepare import prepare_classifier
from tests.models.networks import Net, create_noise_image, open_dataset
from tests.support import Colours


def create_timm_config(size, crop_pct, crop_mode):
    statistics = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
    return {
        "input_size": (3, *size),
        "crop_pct": crop_pct,
        "crop_mode": crop_mode,
        "interpolation": "bicubic",
    } | statistics


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_create_timm_preprocess_any_config_equals_timm_transform(crop_mode):
    rng = np.random.default_rng(0)
    for size, crop_pct in product([(32, 32), (33, 33), (24, 41), (47, 30)], [0.8, 0.95, 1.0, 1.15, 1.3]):
        config = create_timm_config(size, crop_pct, crop_mode)
        transform = timm.data.create_transform(**config, normalize=False)
        preprocess = create_timm_preprocess(config)
        assert deserialize_preprocess(json.loads(json.dumps(vars(preprocess)))) == preprocess
        for image_size in rng.integers(20, 120, (6, 2)).tolist():
            image = create_noise_image(rng, *image_size)
            expected = transform(image).permute(1, 2, 0).numpy()
            assert np.array_equal(preprocess.resize_then_crop(image), expected), config
            assert np.abs(np.asarray(preprocess.crop(image), int) - expected).mean() < 0.5, config


@pytest.mark.parametrize("source", ["module", "directory"])
@pytest.mark.parametrize(
    "geometry", [((64, 64), 1.15, "center"), ((64, 64), 1.0, "border"), ((64, 96), 0.9, "center")], ids=str
)
@torch.no_grad()
def test_load_classifier_timm_config_matches_timm_pipeline(tmp_path, source, geometry):
    config = create_timm_config(*geometry)
    network = timm.create_model("test_convnext", num_classes=3, pretrained_cfg_overlay=config).eval()
    timm.models._hub.save_for_hf(network, tmp_path, safe_serialization=True)
    classifier = cfxlab.load_classifier(network if source == "module" else tmp_path)
    transform = timm.data.create_transform(**config)
    rng = np.random.default_rng(0)
    images = [create_noise_image(rng, *size) for size in rng.integers(20, 200, (4, 2)).tolist()]
    expected = network(torch.stack([transform(image) for image in images]))
    torch.testing.assert_close(classifier.classify(images), expected)


def test_transplant_padded_input_reports_timm_probability_and_box_within_image(tmp_path):
    rng = np.random.default_rng(0)
    for channel, index in product(range(3), range(5)):
        pixels = rng.integers(90, 110, (40, 80, 3), dtype=np.uint8)
        pixels[8:32, 26 + index : 54, channel] = 230
        (tmp_path / str(channel)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"{channel}/{index}.png")
    config = create_timm_config((48, 48), 1.15, "border") | {"mean": (0.5,) * 3, "std": (0.1,) * 3}
    transform = timm.data.create_transform(**config)
    model = cfxlab.load_classifier(Colours(), preprocess=transform)
    result = cfxlab.Transplant(model, tmp_path, aux=None).explain(tmp_path / "0/0.png", "2", distractors=2)
    assert result.flipped
    expected = Colours()(transform(result.counterfactual)[None]).softmax(1)[0, 2].item()
    assert result.record["regions"][-1]["probability"] == pytest.approx(expected, abs=1e-4)
    for region in result.record["regions"]:
        left, top, right, bottom = region["box"]
        assert 0 <= left < right <= 80
        assert 0 <= top < bottom <= 40


@torch.no_grad()
def test_dino_other_statistics_match_timm_pipeline(monkeypatch):
    network = timm.create_model("test_vit", img_size=32).eval()
    network.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "std": (0.9, 0.5, 0.7)}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    images = torch.rand(2, 3, 32, 32)
    tokens = network.forward_features(transforms.Normalize((0.1, 0.2, 0.3), (0.9, 0.5, 0.7))(images))[:, 1:]
    torch.testing.assert_close(Dino("test_vit", 32)(images).flatten(2).mT, tokens)


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"size": 48}, [transforms.Resize(48), transforms.CenterCrop(48)]),
        ({"resize": 48}, [transforms.Resize(48), transforms.CenterCrop(48)]),
        ({"resize": [48, 64]}, [transforms.Resize((48, 64))]),
        (
            {"resize": [48, 64], "size": 40, "interpolation": "bilinear"},
            [transforms.Resize((48, 64)), transforms.CenterCrop(40)],
        ),
    ],
)
@torch.no_grad()
def test_load_classifier_one_size_key_matches_torchvision_resize(keys, steps):
    network = timm.create_model("test_resnet", num_classes=3).eval()
    network.forward = lambda images: images.flatten(1)[:, ::500]
    statistics = [network.pretrained_cfg[name] for name in ("mean", "std")]
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(*statistics)])
    image = create_noise_image(np.random.default_rng(0), 131, 90)
    actual = cfxlab.load_classifier(network, preprocess=keys).classify([image])
    torch.testing.assert_close(actual, network(transform(image)[None]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"resize": [1, 2, 3]}, "height, width"),
        ({"resize": "big"}, "preprocess"),
        ({"resize": 0}, "preprocess.resize"),
        ({"color_mode": "cmyk"}, "rgb, bgr or grey"),
        ({"crop": 3}, "no key 'crop'"),
    ],
)
def test_load_classifier_invalid_preprocess_key_raises(keys, message):
    with pytest.raises(cfxlab.UserError, match=message):
        cfxlab.load_classifier(Net(), preprocess=keys)


@pytest.mark.parametrize("library", ["torchvision", "timm", "timm squash"])
@torch.no_grad()
def test_classify_library_preprocessing_matches_user_pipeline(library):
    if library == "torchvision":
        network = Net()
        preprocess = {"size": 32, "resize": 37}
        steps = [transforms.Resize(37), transforms.CenterCrop(32), transforms.ToTensor()]
        transform = transforms.Compose([*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
    else:
        network = timm.create_model("test_convnext").eval()
        preprocess = {}
        network.pretrained_cfg |= {"crop_mode": "squash" if "squash" in library else "center"}
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    rng = np.random.default_rng(0)
    images = [create_noise_image(rng, *size) for size in rng.integers(20, 300, (12, 2)).tolist()]
    actual = cfxlab.load_classifier(network, preprocess=preprocess).classify(images)
    torch.testing.assert_close(actual, network(torch.stack([transform(image) for image in images])))


@pytest.mark.parametrize(
    "preprocess",
    [
        Preprocess(24, 30),
        Preprocess((56, 72), 64, "bicubic"),
        Preprocess(32, 36, antialias=False),
        Preprocess((16, 32), squash=True),
        Preprocess(40),
        create_timm_preprocess(create_timm_config((32, 48), 1.0, "border")),
        create_timm_preprocess(create_timm_config((32, 32), 1.15, "center")),
    ],
)
def test_resize_and_crop_tensor_input_matches_pil(preprocess):
    noise = create_noise_image(np.random.default_rng(10), 10, 10)
    image = noise.point(lambda value: 40 + value // 2).resize((40, 40), Image.Resampling.NEAREST)
    actual = ResizeAndCrop(preprocess)(to_tensor(image)[None])[0]
    assert (actual - to_tensor(preprocess.resize_then_crop(image))).abs().max() < 1.5 / 255


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_average_pool_any_sizes_equals_torch_exactly(memory_format):
    for input_size, output_size in [((16, 16), (7, 7)), ((16, 14), (5, 7)), ((3, 4), (7, 9)), ((16, 16), (14, 14))]:
        maps = torch.randn(2, 32, *input_size).contiguous(memory_format=memory_format)
        assert torch.equal(average_pool(maps, output_size), F.adaptive_avg_pool2d(maps, output_size))


def write_corner_images(root, count):
    """Write landscape images, in train/ and test/, whose class depends only on the color of the top left corner."""
    rng = np.random.default_rng(0)
    for split, (class_name, red), index in product(("train", "test"), {"dark": 90, "light": 115}.items(), range(count)):
        (root / split / class_name).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 60, (32, 48, 3), dtype=np.uint8)
        pixels[:8, :6, 0] = red
        Image.fromarray(pixels).save(root / split / class_name / f"{index}.png")
    return root


class CornerClassifier(nn.Module):
    """A classifier of squashed 32×32 images, which compares one channel of the corner with a threshold."""

    def __init__(self, channel=0, threshold=0.4, gain=50):
        super().__init__()
        self.channel = channel
        self.threshold = threshold
        self.gain = gain

    def forward(self, x):
        assert x.shape[2:] == (32, 32)
        logit = self.gain * (x[:, self.channel, 1:4, 1:3].mean((1, 2)) - self.threshold)
        return torch.stack([-logit, logit], 1)


class StripeClassifier(nn.Module):
    """A classifier of any input size, which finds stripes with a period of 8 pixels, as they have at 64×64."""

    def forward(self, x):
        profile = x.mean((1, 2))
        wave = torch.exp(2j * torch.pi * torch.arange(profile.shape[1]) / 8)
        amplitude = ((profile - profile.mean(1, keepdim=True)) * wave).mean(1).abs() / (profile.std(1) + 1e-9)
        logit = 50 * (amplitude - 0.5)
        return torch.stack([-logit, logit], 1)


@pytest.mark.parametrize("keys", [{}, {"size": 32}])
def test_select_preprocess_wrong_default_is_corrected_and_logged(tmp_path, capsys, keys):
    context = open_dataset(write_corner_images(tmp_path, 16))
    for _ in ("cold cache", "warm cache"):
        classifier = prepare_classifier(cfxlab.load_classifier(CornerClassifier(), preprocess=keys), *context)
        assert classifier.preprocess == Preprocess(32, squash=True, mean=0, std=1)
        assert "32 of 32 held-out images" in capsys.readouterr().err


def test_select_preprocess_caffe_model_selects_bgr(tmp_path):
    network = CornerClassifier(channel=2, threshold=102 - 123.68, gain=1)
    classifier = prepare_classifier(cfxlab.load_classifier(network), *open_dataset(write_corner_images(tmp_path, 8)))
    image = Image.open(tmp_path / "test/dark/0.png")
    pixels = 255 * to_tensor(image.resize((32, 32), Image.Resampling.BILINEAR)).flip(0)
    expected = network(pixels[None] - torch.tensor([103.939, 116.779, 123.68])[:, None, None])
    torch.testing.assert_close(classifier.classify([image]), expected, atol=1e-3, rtol=0)
    assert "BGR" in classifier.describe_preprocessing()


def test_select_preprocess_wrong_size_is_selected_on_held_out_images(tmp_path):
    """The training images favor 224 pixels, and the held-out images 64."""
    for (split, size), (name, factor), index in product(
        {"train": 224, "test": 64}.items(), {"a": 0, "b": 1}.items(), range(4)
    ):
        stripes = 128 + index + factor * 90 * np.sin(2 * np.pi * np.arange(640) / 640 * size / 8) + np.arange(640) / 64
        (tmp_path / split / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.tile(stripes.astype(np.uint8), (640, 1))).save(tmp_path / split / name / f"{index}.png")
    classifier = cfxlab.load_classifier(StripeClassifier(), preprocess={"mean": 0, "std": 1})
    assert prepare_classifier(classifier, *open_dataset(tmp_path)).preprocess.size == (64, 64)


def test_select_preprocess_explicit_fields_are_kept(tmp_path):
    classifier = cfxlab.load_classifier(CornerClassifier(), preprocess={"size": 32, "resize": 40})
    classifier = prepare_classifier(classifier, *open_dataset(write_corner_images(tmp_path, 4)))
    assert (classifier.preprocess.resize, classifier.preprocess.squash) == (40, False)


def test_select_preprocess_equally_accurate_sizes_raises_until_size_is_stated(image_root):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.raises(cfxlab.UserError, match=r"too weak.*model\.preprocess\.size"):
        prepare_classifier(cfxlab.load_classifier(network), *open_dataset(image_root))
    classifier = cfxlab.load_classifier(network, preprocess={"size": 32})
    assert prepare_classifier(classifier, *open_dataset(image_root)).preprocess == Preprocess(32)


def test_select_preprocess_few_held_out_images_raises(tmp_path):
    with pytest.raises(cfxlab.UserError, match="too weak"):
        prepare_classifier(cfxlab.load_classifier(CornerClassifier()), *open_dataset(write_corner_images(tmp_path, 2)))


def test_select_preprocess_no_matching_label_raises(image_root):
    with pytest.raises(cfxlab.UserError, match="no held-out image"):
        prepare_classifier(cfxlab.load_classifier(Net(), classes=["x", "y", "z"]), *open_dataset(image_root))
