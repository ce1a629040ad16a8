import pytest
import torch
import torchvision

import cfxlab
from cfxlab.inference import optimize
from cfxlab.utils.devices import can_use_onednn
from tests.support import randomize_batch_norm


@pytest.mark.skipif(not can_use_onednn("cpu"), reason="convolutions aren't packed here")
def test_optimize_classifier_packed_convolutions_give_same_logits_and_gradients(monkeypatch):
    classifier = cfxlab.load_classifier(
        randomize_batch_norm(torchvision.models.resnet18(num_classes=5)), preprocess={"size": 64}
    )
    images = torch.rand(4, 3, 64, 64)
    results = []
    for packed in (True, False):
        monkeypatch.setattr(optimize, "can_use_onednn", lambda _, packed=packed: packed)
        network = optimize.optimize_classifier(classifier, images)
        inputs = images.clone().requires_grad_()
        assert network is not classifier
        results.append((network(images[:3]), torch.autograd.grad(network(inputs)[:, 0].sum(), inputs)[0]))
    torch.testing.assert_close(*results)
