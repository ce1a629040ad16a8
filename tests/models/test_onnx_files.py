"""An ONNX file's metadata and final operator determine how it is called and how its output is read."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision import transforms

import cfxlab
from tests.models.exports import save_onnx
from tests.models.networks import ForwardWrapper, Net, create_noise_image, load_test_classifier

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

ULTRALYTICS_METADATA = {"author": "Ultralytics", "task": "classify", "names": "{0: 'cat', 1: 'dog', 2: 'ox'}"}
IMAGE = create_noise_image(np.random.default_rng(0), 70, 45)


@pytest.mark.parametrize("has_fixed_size", [True, False])
@pytest.mark.parametrize(("size", "resize"), [((32, 32), 32), ((32, 48), (32, 48))])
@torch.no_grad()
def test_load_onnx_ultralytics_metadata_sets_preprocessing_and_classes(tmp_path, size, resize, has_fixed_size):
    onnx = pytest.importorskip("onnx")
    network = nn.Sequential(Net(), nn.Softmax(1)).eval()
    metadata = ULTRALYTICS_METADATA | {"imgsz": str(list(size))}
    path = save_onnx(network, tmp_path / "best.onnx", torch.rand(1, 3, *size), metadata=metadata)
    if not has_fixed_size:
        model = onnx.load(path)
        for axis in (2, 3):
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
        onnx.save(model, path)
    classifier = cfxlab.load_classifier(path)
    transform = transforms.Compose([transforms.Resize(resize), transforms.CenterCrop(size), transforms.ToTensor()])
    assert classifier.classes == ["cat", "dog", "ox"]
    assert not classifier.spec.guessed_fields
    torch.testing.assert_close(classifier.classify([IMAGE]).softmax(1), network(transform(IMAGE)[None]))


def test_load_onnx_ultralytics_detector_is_refused(tmp_path):
    path = save_onnx(Net(), tmp_path / "best.onnx", metadata=ULTRALYTICS_METADATA | {"task": "detect"})
    with pytest.raises(cfxlab.UserError, match="task=detect"):
        cfxlab.load_classifier(path)


@pytest.mark.parametrize(
    ("pixel_range", "scale", "offset"),
    [("NominalRange_0_255", 255, 0), ("Normalized_0_1", 1, 0), ("Normalized_1_1", 2, -1)],
)
@torch.no_grad()
def test_load_onnx_standard_pixel_range_sets_normalization(tmp_path, pixel_range, scale, offset):
    net = Net()
    images = torch.rand(2, 3, 32, 32)
    path = save_onnx(net, tmp_path / "net.onnx", metadata={"Image.NominalPixelRange": pixel_range})
    classifier = cfxlab.load_classifier(path)
    assert classifier.spec.guessed_fields.isdisjoint({"mean", "std"})
    torch.testing.assert_close(classifier(images), net(images * scale + offset), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("quantization_format", ["QDQ", "QOperator"])
@pytest.mark.parametrize("activation", [nn.Softmax(1), nn.Sigmoid()])
@torch.no_grad()
def test_load_onnx_statically_quantized_file_keeps_its_activation(tmp_path, activation, quantization_format):
    runtime = pytest.importorskip("onnxruntime")
    quantization = pytest.importorskip("onnxruntime.quantization")
    images = torch.rand(8, 3, 32, 32)
    feeds = iter([{"x": images.numpy()}])

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    float_path = save_onnx(nn.Sequential(Net(classes=40), activation).eval(), tmp_path / "float.onnx")
    path = tmp_path / "quantized.onnx"
    quantization.quantize_static(
        float_path,
        path,
        CalibrationReader(),
        quantization.QuantFormat[quantization_format],
        activation_type=quantization.QuantType.QUInt8,
    )
    scores = torch.from_numpy(runtime.InferenceSession(path).run(None, {"x": images.numpy()})[0])
    classifier = load_test_classifier(path)
    assert classifier.has_multiple_labels == isinstance(activation, nn.Sigmoid)
    if classifier.has_multiple_labels:
        torch.testing.assert_close(classifier(images).sigmoid(), scores)
    else:
        assert (scores.sum(1) - 1).abs().max() > 1e-3
        torch.testing.assert_close(classifier(images).softmax(1), scores / scores.sum(1, keepdim=True))


@torch.no_grad()
def test_load_onnx_sum_of_sigmoids_is_read_as_probabilities(tmp_path):
    network = ForwardWrapper(Net(), lambda net, x: 0.3 * net(x).sigmoid() + 0.7 * net(-x).sigmoid())
    images = torch.rand(2, 3, 32, 32)
    classifier = load_test_classifier(save_onnx(network, tmp_path / "net.onnx"), classes=["a", "b", "c"], label="c")
    torch.testing.assert_close(classifier(images).softmax(1)[:, 1], network(images)[:, 2])
