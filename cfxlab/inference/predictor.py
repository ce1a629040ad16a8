"""Run a network on the images of a dataset, with one cache entry for each image."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.preprocess import Preprocess, to_float_images
from cfxlab.inference.store import Store
from cfxlab.models.classifier import PreparedClassifier
from cfxlab.models.graph.kernels import use_fast_kernels
from cfxlab.utils.batching import get_batch_policy, run_in_batches, scale_to_image_size
from cfxlab.utils.cache import Arrays, compute_hash, create_entry_key
from cfxlab.utils.console import create_progress_bar
from cfxlab.utils.devices import enable_heap_reuse, run_with_oom_retry, use_strict_float32
from cfxlab.utils.transfer import HOST, start_download, upload
from cfxlab.utils.workers import prefetch

INPUT = "input"  # the entry of an image's arrays that goes to the network
OUTPUT = "output"  # the entry that `Predictor.predict` returns


class Predictor:
    """Compute a network's output for each image once.

    Workers decode the next batch and write the previous one while the device computes. Kernels, and so rounding, depend
    on the batch size. Every batch is padded to one size, so that an output does not depend on what was cached before.

    Args:
        key: Identifies the network and its preprocessing in the cache.
        load_input: Returns an image's arrays. It runs in a worker thread. The `INPUT` array goes to `forward`, and any
            others are cached as they are.
        forward: Maps the inputs [n, ...] on the device to an output [n, ...], or to several by name.
        dataset: The dataset of the samples.
        store: Holds the outputs.
        device: The device of the network.
        image_size: The height and width that the network works at, which limits the batch size.
        label: The label of the progress bar.
        get_input_hash: Returns a hash of what `load_input` reads for a sample. The default is the image's hash.
    """

    def __init__(
        self,
        key: str,
        load_input: Callable[[Sample], Arrays],
        forward: Callable[[Tensor], Tensor | Mapping[str, Tensor]],
        *,
        dataset: Dataset,
        store: Store,
        device: torch.device,
        image_size: Sequence[int],
        label: str,
        get_input_hash: Callable[[Sample], str] | None = None,
    ) -> None:
        enable_heap_reuse()
        self.key = key
        self.load_input = load_input
        self.forward = forward
        self.dataset = dataset
        self.store = store
        self.device = device
        self.label = label
        self.get_input_hash = get_input_hash or dataset.get_content_hash
        self.batch_size = scale_to_image_size(get_batch_policy(device).cached_image_count, image_size)
        self._key_suffix = compute_hash(key, device.type, self.batch_size)

    def predict(self, samples: Sequence[Sample], device: torch.device | None = None) -> list[Tensor]:
        """Return the output for each sample on `device`, by default the network's. Callers must not modify them."""
        device = device or self.device
        return self.load(samples, lambda arrays: upload(arrays[OUTPUT], device), device)

    def predict_on_host(self, samples: Sequence[Sample]) -> Tensor:
        """Return the outputs [n, ...] for one or more samples on the host."""
        return torch.stack(self.predict(samples, HOST))

    @torch.inference_mode(False)  # a later search may need gradients through these tensors
    def load[T](self, samples: Sequence[Sample], convert: Callable[[Arrays], T], device: torch.device) -> list[T]:
        """Return `convert(arrays)` for each sample's cached arrays. `convert` puts them on `device`."""
        keys = list(map(self._get_entry_key, samples))
        return self.store.load(keys, partial(self._compute, dict(zip(keys, samples, strict=True))), convert, device)

    def fill(self, samples: Sequence[Sample]) -> None:
        """Compute the outputs that the disk cache lacks, without holding them in memory."""
        samples_by_key = {self._get_entry_key(sample): sample for sample in samples}
        self.store.fill(samples_by_key, partial(self._compute, samples_by_key))

    def iterate_batches(self, samples: Sequence[Sample]) -> Iterator[Tensor]:
        """Return an iterator over the outputs [batch, ...] on the device, for more samples than fit in memory."""
        self.fill(samples)  # now, so that its progress bar does not open inside the caller's
        batch_size = get_batch_policy(self.device).head_input_count
        return (torch.stack(self.predict(batch)) for batch in batched(samples, batch_size))

    def _get_entry_key(self, sample: Sample) -> str:
        return create_entry_key(self.get_input_hash(sample), self._key_suffix)

    def _compute(self, samples_by_key: Mapping[str, Sample], keys: list[str]) -> Iterator[Arrays]:
        inputs = self._load_inputs([samples_by_key[key] for key in keys])
        with create_progress_bar(self.label, len(keys)) as bar:
            previous: list[Callable[[], list[Arrays]]] = []
            for batch in batched(inputs, self.batch_size):
                # The device gets this batch before the host waits for the previous one.
                downloads = run_with_oom_retry(self._start_batch, self._pad_batch(batch), device=self.device)
                yield from (arrays for finish in previous for arrays in finish())
                previous = [partial(_collect_entries, downloads, len(batch))]
                bar.update(len(batch))
            yield from (arrays for finish in previous for arrays in finish())

    def _load_inputs(self, samples: Sequence[Sample]) -> Iterator[Arrays]:
        return prefetch(self.load_input, samples, 2 * self.batch_size)

    def _pad_batch(self, batch: tuple[Arrays, ...]) -> tuple[Arrays, ...]:
        return batch + batch[-1:] * (self.batch_size - len(batch))

    @torch.no_grad()
    def _start_batch(self, batch: Sequence[Arrays]) -> list[Callable[[], list[Arrays]]]:
        """Queue the forward pass and the download. The one function in the result returns each image's entry."""
        with use_strict_float32(), use_fast_kernels(self.device):
            outputs = self.forward(upload(np.stack([arrays[INPUT] for arrays in batch]), self.device))
        named_outputs = {OUTPUT: outputs} if isinstance(outputs, Tensor) else outputs
        wait_for_arrays = start_download(list(named_outputs.values()))

        def create_entries() -> list[Arrays]:
            columns = dict(zip(named_outputs, wait_for_arrays(), strict=True))
            return [
                {name: array for name, array in arrays.items() if name != INPUT}
                | {name: np.array(column[index], order="C") for name, column in columns.items()}
                for index, arrays in enumerate(batch)
            ]

        return [create_entries]


class HeadPredictor(Predictor):
    """Compute a head's logits from the cached outputs of its trunk's predictor.

    A head's batches are large, because it can take longer to read its weights than to apply them, and are not padded.
    """

    def __init__(self, key: str, trunk: Predictor, head: Callable[[Tensor], Tensor]) -> None:
        super().__init__(
            key,
            trunk.load_input,
            lambda features: run_in_batches(head, features, self.batch_size),
            dataset=trunk.dataset,
            store=trunk.store,
            device=trunk.device,
            image_size=(1, 1),
            label="Classifying",
        )
        self.trunk = trunk
        self.batch_size = get_batch_policy(trunk.device).head_input_count

    def _load_inputs(self, samples: Sequence[Sample]) -> Iterator[Arrays]:
        self.trunk.fill(samples)
        batches = (self.trunk.predict(batch, HOST) for batch in batched(samples, self.batch_size))
        return ({INPUT: features.numpy()} for batch in batches for features in batch)

    def _pad_batch(self, batch: tuple[Arrays, ...]) -> tuple[Arrays, ...]:
        return batch


def _collect_entries(downloads: Sequence[Callable[[], list[Arrays]]], count: int) -> list[Arrays]:
    return [entry for finish in downloads for entry in finish()][:count]


def create_logit_predictor(classifier: PreparedClassifier, dataset: Dataset, store: Store) -> Predictor:
    """Create the predictor of a prepared classifier's float32 logits, through its own preprocessing."""
    return Predictor(
        compute_hash("logits", classifier.key),
        lambda sample: {INPUT: classifier.preprocess_image(dataset.image(sample))},
        lambda pixels: classifier(to_float_images(pixels)).float(),
        dataset=dataset,
        store=store,
        device=classifier.device,
        image_size=classifier.preprocess.size,
        label="Classifying",
    )


def create_feature_predictor(
    key: str,
    network: Callable[[Tensor], Tensor],
    preprocess: Preprocess,
    *,
    dataset: Dataset,
    store: Store,
    device: torch.device,
    image_size: Sequence[int],
    label: str = "Features",
) -> Predictor:
    """Create the predictor of a `network` that takes the crops [n, 3, h, w] of `preprocess`, with values in [0, 1].

    The other arguments are those of `Predictor`.
    """
    return Predictor(
        key,
        lambda sample: {INPUT: np.asarray(preprocess.crop(dataset.image(sample)))},
        lambda pixels: network(to_float_images(pixels)),
        dataset=dataset,
        store=store,
        device=device,
        image_size=image_size,
        label=label,
    )
