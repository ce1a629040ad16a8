import pytest
import torch

import cfxlab
from cfxlab.errors import UserError
from cfxlab.training.settings import FineTuning
from tests.support import read_metrics


@pytest.mark.slow
def test_train_head_changes_only_layers_after_the_cut(cli, image_root):
    arguments = ["+experiment=folder", "solver=screened", "dataset.root=photos", "logger=none", "pictures=0"]
    training = ["task=train", "train.layers=head", "train.epochs=2", "train.batch=8", "model.cut=layer4.0"]
    cli(*arguments, "model.preprocess.size=64", *training, "hydra.run.dir=train")
    cli(*arguments, "model.checkpoint=train/model.safetensors", "hydra.run.dir=run")
    trained = cfxlab.load_classifier("resnet18.a1_in1k", "train/model.safetensors").network.state_dict()
    pretrained = cfxlab.load_classifier("resnet18.a1_in1k").network.state_dict()
    changed = {name for name, value in trained.items() if not torch.equal(value, pretrained[name])}
    layers = ["fc", "layer4.1.bn1", "layer4.1.bn2"]
    expected = {f"{layer}.{name}" for layer in layers for name in ("weight", "bias")}
    assert changed == expected | {"layer4.1.conv1.weight", "layer4.1.conv2.weight"}
    assert read_metrics("run")["accuracy"] == pytest.approx(read_metrics("train")["accuracy"])


def test_fine_tuning_rejects_unknown_layers():
    with pytest.raises(UserError, match=r"train\.layers must be all or head"):
        FineTuning(layers="last")
