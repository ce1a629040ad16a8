"""With the user's transform, probabilities match the user's pipeline and coordinates map correctly."""

import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from timm.data import create_transform
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_to_tensor

import cfxlab
from cfxlab.models.saving import serialize_classifier
from cfxlab.training.prepare import prepare_classifier
from tests.models.networks import Net, create_noise_image, open_dataset

NORMALIZE_STEPS = [v1.ToTensor(), v1.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))]
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)


def create_processor(class_name, **options):
    processor = getattr(pytest.importorskip("transformers"), class_name)(**options)
    return processor, lambda image: processor(image, return_tensors="pt").pixel_values[0]


def create_tensor_transform(*steps):
    transform = v2.Compose(steps)
    return transform, lambda image: transform(pil_to_tensor(image))


def transform_by_keyword(*, image):
    """Take and return the image by name, as albumentations does."""
    return {"image": v1.Compose([*NORMALIZE_STEPS, v1.Resize((32, 40))])(image)}


# Each factory returns a transform of PIL images, or a transform and the function that applies it to a PIL image.
TRANSFORMS = {
    "standard": lambda: v1.Compose([v1.Resize(40), v1.CenterCrop(33), *NORMALIZE_STEPS]),
    "squash": lambda: v1.Compose([v1.Resize((32, 48), v1.InterpolationMode.LANCZOS), v1.ToTensor()]),
    "squash and crop": lambda: v1.Compose([v1.Resize((40, 57)), v1.CenterCrop(32), *NORMALIZE_STEPS]),
    "wide crop": lambda: v1.Compose([v1.Resize(64), v1.CenterCrop((32, 48)), *NORMALIZE_STEPS]),
    "tensor first": lambda: v1.Compose([*NORMALIZE_STEPS, v1.Resize(36, antialias=False), v1.CenterCrop(32)]),
    "nearest": lambda: v1.Compose([v1.Resize((32, 32), v1.InterpolationMode.NEAREST), *NORMALIZE_STEPS]),
    "3-channel grayscale": lambda: v1.Compose([v1.Resize((32, 32)), v1.Grayscale(3), *NORMALIZE_STEPS]),
    "bgr": lambda: v1.Compose([v1.Resize((32, 32)), *NORMALIZE_STEPS, lambda x: x.flip(0)]),
    "v2": lambda: v2.Compose([v2.ToImage(), v2.Resize(37), v2.CenterCrop(32), TO_FLOAT]),
    "v2 on tensors": lambda: create_tensor_transform(v2.Resize(37), v2.CenterCrop(32), TO_FLOAT),
    "preset": ResNet18_Weights.DEFAULT.transforms,
    "timm": lambda: create_transform(48, interpolation="bicubic", crop_pct=0.9),
    "timm large": lambda: create_transform(448, crop_mode="squash", crop_pct=0.95),
    "timm padded": lambda: create_transform(96, crop_pct=1.15),
    "timm border": lambda: create_transform((3, 64, 96), crop_mode="border", interpolation="bicubic"),
    "timm rectangular": lambda: create_transform((3, 96, 64), crop_pct=0.9),
    "keyword": lambda: (transform_by_keyword, lambda image: transform_by_keyword(image=np.array(image))["image"]),
    "vit": lambda: create_processor("ViTImageProcessor", size=32),
    "convnext": lambda: create_processor("ConvNextImageProcessor", size={"shortest_edge": 48}),
    "deit": lambda: create_processor("DeiTImageProcessor"),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@torch.no_grad()
def test_user_transform_supported_type_matches_logits_and_coordinates(name):
    result = TRANSFORMS[name]()
    transform, apply_transform = result if isinstance(result, tuple) else (result, result)
    net = Net()
    rng = np.random.default_rng(0)
    classifier = cfxlab.load_classifier(net, preprocess=transform)
    images = [create_noise_image(rng, *rng.integers(20, 300, 2)) for _ in range(5)]
    expected_logits = net(torch.stack([apply_transform(image) for image in images]))
    torch.testing.assert_close(classifier.classify(images), expected_logits, atol=2e-5, rtol=1e-5)

    # The transform must move the center of a white square to the position that `normalize_keypoints` predicts.
    height, width = classifier.preprocess.size
    for size in rng.integers(300, 600, (6, 2)).tolist():
        image = Image.new("RGB", size)
        center = np.array(size) // 2 + rng.integers(-20, 20, 2)
        background = apply_transform(image)
        image.paste("white", (*(center - 40), *(center + 40)))
        intensity = (apply_transform(image) - background).mean(0).numpy()
        centroid = [
            np.average(np.arange(0.5, length), weights=intensity.sum(axis))
            for axis, length in enumerate((width, height))
        ]
        expected = classifier.preprocess.normalize_keypoints(center[None], *size)[0] * (width, height)
        np.testing.assert_allclose(centroid, expected, atol=0.6 if name in ("nearest", "tensor first") else 0.1)


@pytest.mark.parametrize("name", ["squash and crop", "bgr", "timm border"])
def test_checkpoint_transform_round_trips(tmp_path, name):
    path = tmp_path / "model.safetensors"
    image = create_noise_image(np.random.default_rng(0), 50, 41)
    original = cfxlab.load_classifier(Net(), preprocess=TRANSFORMS[name]())
    path.write_bytes(serialize_classifier(original))
    torch.testing.assert_close(cfxlab.load_classifier(Net(), path).classify([image]), original.classify([image]))


@pytest.mark.parametrize("conversion", ["after resize", "on open", "settings"])
@torch.no_grad()
def test_user_transform_single_channel_model_matches_grayscale_conversion(conversion):
    net = Net(channels=1)
    image = create_noise_image(np.random.default_rng(0), 50, 41)
    grayscale_steps = [v1.Grayscale()] if conversion == "after resize" else []
    transform = v1.Compose([v1.Resize((32, 32)), *grayscale_steps, v1.ToTensor(), v1.Normalize(0.4, 0.2)])
    settings = {"size": 32, "resize": 32, "squash": True, "mean": 0.4, "std": 0.2}
    classifier = cfxlab.load_classifier(net, preprocess=settings if conversion == "settings" else transform)
    expected = net(transform(image if grayscale_steps else image.convert("L"))[None])
    torch.testing.assert_close(classifier.classify([image]), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("steps", "crop_box"),
    [([], (0, 0, 32, 32)), ([v1.Resize(24)], (0, 0, 32, 32)), ([v1.CenterCrop(16), v1.Resize(24)], (8, 8, 24, 24))],
)
@torch.no_grad()
def test_user_transform_size_dependent_accepts_only_dataset_size(image_root, steps, crop_box):
    net = Net()
    transform = v1.Compose([*steps, *NORMALIZE_STEPS])
    classifier = prepare_classifier(cfxlab.load_classifier(net, preprocess=transform), *open_dataset(image_root))
    image = Image.open(image_root / "1 red/0.png")
    torch.testing.assert_close(classifier.classify([image]), net(transform(image)[None]), atol=2e-5, rtol=1e-5)
    assert classifier.preprocess.get_crop_box(32, 32) == pytest.approx(crop_box)

    with pytest.raises(cfxlab.UserError, match="must be 32×32"):
        cfxlab.Transplant(classifier, image_root, aux=None).explain(image.resize((40, 32)))
    image.resize((40, 32)).save(image_root / "1 red/wide.png")
    with pytest.raises(cfxlab.UserError, match="images differ in size"):
        prepare_classifier(cfxlab.load_classifier(net, preprocess=transform), *open_dataset(image_root))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([v1.RandomHorizontalFlip(0.001), *NORMALIZE_STEPS], "holds RandomHorizontalFlip"),
        ([*NORMALIZE_STEPS, lambda x: x + random.random() + np.random.rand() + torch.rand(())], "different results"),
        ([ImageOps.mirror, *NORMALIZE_STEPS], "does more than resize"),
        ([v1.Pad(4, padding_mode="reflect"), *NORMALIZE_STEPS], "does more than resize"),
        ([*NORMALIZE_STEPS, lambda x: x[:, :24, :24]], "does more than resize"),
        ([v1.ToTensor(), lambda x: x.square()], "does more than resize"),
        ([v1.ToTensor(), lambda x: x - x.mean()], "no fixed mean"),
        ([], "end it with ToTensor"),
        ([v1.ToTensor(), torch.flatten], "not one image"),
    ],
)
def test_user_transform_unsupported_step_raises_and_preserves_rng(steps, message):
    net = Net()
    python_state = random.getstate()
    numpy_position = np.random.get_state()[2]
    torch_state = torch.get_rng_state()
    with pytest.raises(cfxlab.UserError, match=message):
        cfxlab.load_classifier(net, preprocess=v1.Compose([v1.Resize((32, 32)), *steps]))
    assert random.getstate() == python_state
    assert np.random.get_state()[2] == numpy_position
    assert torch.equal(torch.get_rng_state(), torch_state)
