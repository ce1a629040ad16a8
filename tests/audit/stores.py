"""Image stores over arrays, for tests of single cues."""

import numpy as np
import torch
from PIL import Image

import cfxlab
from cfxlab.audit.images import ImageStore
from cfxlab.regions.extractor import DenseFeatureExtractor


def generate_noise(seed, width, height):
    return np.random.default_rng(seed).integers(70, 180, (height, width, 3), np.uint8)


def classify_by_channel_mean(images):
    return images.mean((2, 3))[:, :2]


def create_store(arrays, model=classify_by_channel_mean, **preprocess):
    """Return the store of a dataset of `arrays`, whose samples are in that order. Its two labels alternate."""
    size = len(arrays[0])
    preprocess = {"size": size, "resize": size, "squash": False, "mean": 0.0, "std": 1.0} | preprocess
    pairs = [(Image.fromarray(np.uint8(np.rint(array))), "ab"[index % 2]) for index, array in enumerate(arrays)]
    classifier = cfxlab.load_classifier(model, preprocess=preprocess, probabilities=False)
    method = cfxlab.Transplant(classifier, pairs, aux=None, device=torch.device("cpu")).method
    extractor = DenseFeatureExtractor(method.classifier, None, method.runtime.cache, half=False)
    return ImageStore(method.classifier, extractor, method.dataset, method.runtime.store)
