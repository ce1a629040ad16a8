"""Train and evaluate a two-class timm model on tensors, without cfxlab."""

import time
from dataclasses import dataclass

import timm
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn import functional as F
from torchvision.transforms import v2

from benchmarks.waterbirds.data import CLASSES
from cfxlab.data.images.preprocess import IMAGENET_MEAN, IMAGENET_STD

STEP_COUNT = 200
BATCH_SIZE = 32
LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class Trainer:
    """The architecture `name` at an input of `size` pixels, cropped from images of `side` pixels."""

    name: str
    size: int
    device: torch.device

    @property
    def side(self):
        return self.size * 8 // 7

    @property
    def preprocess(self):
        return {"size": self.size, "resize": self.side, "squash": False, "mean": IMAGENET_MEAN, "std": IMAGENET_STD}

    def create_network(self, *, pretrained):
        network = timm.create_model(self.name, pretrained=pretrained, num_classes=len(CLASSES))
        return network.to(self.device, memory_format=torch.channels_last).eval()

    def train(self, split, seed, *, weights=None, edit=None, step_count=STEP_COUNT):
        """Fine-tune all ImageNet weights with AdamW, random crops and mirroring.

        Args:
            split: The training images.
            seed: The seed of the last layer and the batches.
            weights: Each image's sampling weight. The default is uniform.
            edit: Maps a batch, as a `Split`, to edited images.
            step_count: The number of steps.
        """
        torch.manual_seed(seed)
        network = self.create_network(pretrained=True).train()
        optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, step_count, pct_start=0.1)
        for indices, images in self._sample_batches(split, step_count, weights, edit):
            optimizer.zero_grad()
            F.cross_entropy(network(self._normalize(images)), split.labels[indices].to(self.device)).backward()
            optimizer.step()
            schedule.step()
        return network.eval()

    def select_unseen(self, split, seed):
        """Return the images that `train` never draws with its defaults: about a quarter of them."""
        torch.manual_seed(seed)
        self.create_network(pretrained=True)
        seen = torch.cat([indices for indices, _ in self._sample_batches(split, STEP_COUNT, None, None)])
        return split[~torch.isin(torch.arange(len(split)), seen)]

    def load_or_train(self, path, split, seed, **options):
        """Return the network at `path` and the processor seconds of its training. Train it if `path` is missing."""
        if not path.exists():
            start = time.process_time()
            state = self.train(split, seed, **options).state_dict()
            metadata = {"seconds": str(time.process_time() - start)}
            save_file({key: value.contiguous() for key, value in state.items()}, path, metadata)
        network = self.create_network(pretrained=False)
        with safe_open(path, "pt") as file:
            network.load_state_dict(file.get_tensors())
            return network, float(file.metadata()["seconds"])

    @torch.no_grad()
    def compute_features(self, network, split):
        """Return the input [n, d] of the last layer for the center crops of `split`."""
        batches = (self._normalize(v2.CenterCrop(self.size)(images)) for images in split.images.split(BATCH_SIZE))
        return torch.cat([network.forward_head(network.forward_features(batch), pre_logits=True) for batch in batches])

    @torch.no_grad()
    def predict(self, network, split):
        return network.get_classifier()(self.compute_features(network, split)).argmax(1).cpu()

    def _sample_batches(self, split, step_count, weights, edit):
        augment = v2.Compose([v2.RandomCrop(self.size), v2.RandomHorizontalFlip()])
        for _ in range(step_count):
            indices = torch.multinomial(torch.ones(len(split)) if weights is None else weights, BATCH_SIZE, True)
            yield indices, torch.stack(list(map(augment, edit(split[indices]) if edit else split.images[indices])))

    def _normalize(self, images):
        inputs = v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)(images.to(self.device) / 255)
        return inputs.contiguous(memory_format=torch.channels_last)


def compute_group_accuracies(predictions, split):
    """Return the accuracy of landbirds on land and on water, then of waterbirds on land and on water."""
    return [float((predictions == split.labels)[split.groups == group].float().mean()) for group in range(4)]
