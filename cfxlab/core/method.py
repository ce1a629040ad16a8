"""The Lightning modules that methods extend: `QueryMethod`, `DatasetMethod`, and their base class `Method`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import lightning as L
import torch

from cfxlab.core.conclusion import Conclusion, Scope
from cfxlab.core.declaration import Declaration
from cfxlab.core.metrics import Measures, MetricCatalog
from cfxlab.core.records import FLIPPED_REASON, MODEL_FILE, NOT_FLIPPED_REASON, ReadFile, Record, Result, Status
from cfxlab.core.reference_index import ACCURACY_SAMPLE_SIZE, ReferenceIndex, get_top_classes, predict_classes
from cfxlab.core.runtime import LazyFactory, ObjectCache, Runtime
from cfxlab.core.settings import ExampleSettings, MethodSettings
from cfxlab.core.targets import NO_CLASS, TARGET_RULES, Request, TargetSelector, resolve_class_name
from cfxlab.data.base import Sample
from cfxlab.errors import require
from cfxlab.inference.predictor import Predictor, create_logit_predictor
from cfxlab.models.classifier import Classifier, PreparedClassifier
from cfxlab.models.copying import copy_module
from cfxlab.models.fingerprint import Fingerprint, compute_fingerprint, create_probe_images
from cfxlab.models.labels import create_true_label_getter
from cfxlab.models.loading.classifiers import load_classifier, require_weights
from cfxlab.models.saving import serialize_classifier
from cfxlab.training.fine_tuning import fine_tune_classifier
from cfxlab.training.prepare import (
    adapt_to_dataset,
    finalize_classifier,
    prepare_classifier,
    require_label,
    require_supported_size,
)
from cfxlab.utils.devices import run_with_oom_retry, use_strict_float32

if TYPE_CHECKING:
    from cfxlab.report.card import Card
    from cfxlab.report.page import Section


@dataclass
class TrainingResult:
    """The output of `task=train`."""

    metrics: dict[str, Any]  # such as the accuracy
    fingerprints: dict[str, Fingerprint]  # of the trained networks, by config group
    files: dict[str, bytes] = field(default_factory=dict)  # by path relative to the run directory


class Method[SettingsT: MethodSettings, RecordT: Record](L.LightningModule):
    """The base class of all methods, which loads the networks and creates records.

    Subclass `QueryMethod` or `DatasetMethod`, and set `declaration`. A class that subclasses `Method` itself becomes a
    subclass of whichever of the two its `declaration.per_query` selects.

    The constructor loads nothing, so that the module can be sent to other processes. `create` returns a built one.
    """

    declaration: ClassVar[Declaration]

    # `build` sets these.
    classifier: PreparedClassifier
    examples: ReferenceIndex
    targets: TargetSelector

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not hasattr(cls, "declaration"):  # an abstract class
            return
        required_base = QueryMethod if cls.declaration.per_query else DatasetMethod
        if not issubclass(cls, required_base):
            # Insert it after the plug-in's own subclasses of `Method`, so that their overrides take precedence.
            index = 1 + max(index for index, base in enumerate(cls.__bases__) if issubclass(base, Method))
            bases = (*cls.__bases__[:index], required_base, *cls.__bases__[index:])
            cls.__bases__ = tuple(base for base in bases if base is not Method)

    def __init__(self, settings: SettingsT, runtime: Runtime) -> None:
        super().__init__()
        self.settings = settings
        self.runtime = runtime
        self.dataset = runtime.dataset
        self.fingerprints: dict[str, Fingerprint] = {}  # of the networks that results depend on, by config group
        self.metric_functions: list[Callable[..., list[Measures]]] = []
        self.built = False
        self._model: Classifier | None = None

    @classmethod
    def create(cls, settings: SettingsT, runtime: Runtime) -> Self:
        """Create the method, and load its networks on `runtime.device`."""
        method = cls(settings, runtime)
        method._build_on_device(runtime.device)
        return method

    def build(self) -> None:
        """Load the networks. The default loads only the classifier; override it to load more."""
        self.load_prepared_classifier()
        pool = getattr(self.settings, "pool", ExampleSettings.pool)
        self.targets = self.examples.create_target_selector(self.settings.target, pool)

    @property
    def predictor(self) -> Predictor:
        """The cached float32 logits of `classifier` on the dataset's images."""
        create = partial(create_logit_predictor, self.classifier, self.dataset, self.runtime.store)
        return self.runtime.reuse("logits", [self.classifier], create)

    @property
    def catalog(self) -> MetricCatalog:
        """The descriptions of the declared metrics, and of those that the `metric` group adds."""
        functions = [getattr(function, "func", function) for function in self.metric_functions]  # unwrap partials
        extra_metrics = [metric for function in functions for metric in getattr(function, "metrics", ())]
        return self.declaration.create_catalog(*extra_metrics)

    @property
    def get_true_label(self) -> Callable[[Sample], int]:
        """The function that returns a sample's label as an index into the classifier's classes, or `NO_CLASS`."""
        create = partial(create_true_label_getter, self.classifier.classes, self.dataset)
        return self.runtime.reuse("true_labels", [self.classifier], create)

    def load_prepared_classifier(self) -> None:
        """Set `classifier` and `examples`."""
        runtime = self.runtime

        def load() -> tuple[PreparedClassifier, ReferenceIndex]:
            self.classifier = prepare_classifier(self.load_model(), self.dataset, runtime.cache, runtime.device)
            predict = partial(predict_classes, self.predictor)
            return self.classifier, ReferenceIndex(self.dataset, self.classifier.classes, predict)

        self.classifier, self.examples = runtime.reuse("networks", [Method, self.settings.model], load)

    def load_model(self) -> Classifier:
        """Return the unprepared classifier of `settings.model`. Raise `UserError` if it lacks `settings.target`."""
        classifier = self._model or self._select_target_label(self._load_adapted_model())
        require_label(classifier)
        keeps_classes = classifier.classes and not classifier.spec.fit
        resolve_class_name(self.settings.target, classifier.classes if keeps_classes else self.dataset.classes)
        return classifier

    def load_classifier(self, source: Any) -> Classifier:
        """Build the setting `source`, which specifies a classifier or a plain module."""
        model = self.runtime.build(source)
        return model if isinstance(model, Classifier) else load_classifier(model)

    def require_keypoints(self, samples: Sequence[Sample]) -> None:
        """Raise `UserError` if a sample has no keypoints, for a loss that needs them."""
        for sample in samples:
            has_keypoints = self.dataset.get_keypoints(sample) is not None
            require(has_keypoints, f"The parts loss needs keypoints, and {sample.id} has none. Set loss.lambda2=0.")

    def new_record(self, request: Request, flipped: bool | None = None, **fields: Any) -> RecordT:
        """Create the record of a request.

        Args:
            request: The query, with its source and target classes.
            flipped: Whether the counterfactual reached the target, or None if the query was skipped.
            **fields: Further fields of the record. They override those derived from `request` and `flipped`.
        """
        label = request.sample.label
        classes = self.classifier.classes
        true_label = self.get_true_label(request.sample)
        defaults: dict[str, Any] = {
            "query": request.sample.id,
            "status": Status.SKIPPED if flipped is None else Status.FLIPPED if flipped else Status.FAILED,
            "reason": FLIPPED_REASON if flipped else request.skip or NOT_FLIPPED_REASON,
            "label": None if label is None else self.dataset.classes[label],
            "source": None if request.source == NO_CLASS else classes[request.source],
            "target": None if request.target == NO_CLASS else classes[request.target],
            "is_correct": None if NO_CLASS in (true_label, request.source) else bool(true_label == request.source),
            "group": request.sample.group,
        }
        return self.declaration.record(**defaults | fields)  # type: ignore[return-value]

    def measure(self, explanations: Any, count: int) -> list[Measures]:
        """Apply the functions of the `metric` group to a batch of `count` explanations, and merge their measures."""
        merged: list[Measures] = [{} for _ in range(count)]
        for function in self.metric_functions:
            for query_measures, new_measures in zip(merged, function(explanations), strict=True):
                query_measures.update(new_measures)
        return merged

    def _load_adapted_model(self) -> Classifier:
        return adapt_to_dataset(self.load_classifier(self.settings.model), self.dataset, self.runtime.device)

    def _select_target_label(self, model: Classifier) -> Classifier:
        """Reduce a multi-label model to the two classes of the requested label. Return any other model unchanged."""
        label = model.label if str(self.settings.target) in TARGET_RULES else str(self.settings.target)
        return model.select_label(label) if label and model.has_multiple_labels else model

    @torch.inference_mode(False)
    def _build_on_device(self, device: torch.device) -> None:
        self.runtime = replace(self.runtime, device=device)
        self.settings.check_data(self.dataset)
        metric_group: Mapping[str, Any] = self.settings.metric or {}
        sources = [source for source in metric_group.values() if source]
        self.metric_functions = self.runtime.reuse("metrics", sources, lambda: list(map(self.runtime.build, sources)))
        source = self.settings.model
        model = self._select_target_label(self.runtime.reuse("model", [source], self._load_adapted_model))
        if model.labels:  # everything that `build` caches for later requests depends on the label

            def create_label_cache() -> tuple[Classifier, ObjectCache]:
                return model, ObjectCache()

            model, objects = self.runtime.reuse("label", [source, model.label], create_label_cache)
            self.runtime = replace(self.runtime, objects=objects)
        elif model.has_multiple_labels and not isinstance(source, LazyFactory):
            # In Python, each request may still name its label.
            self.classifier = finalize_classifier(model, self.dataset, self.runtime.cache)
            return
        vars(self)["_model"] = model  # not a child module: `build` chooses what Lightning moves between devices
        self.build()
        self.fingerprints["model"] = self.classifier.fingerprint
        self.built = True


class QueryMethod[SettingsT: MethodSettings, RecordT: Record](Method[SettingsT, RecordT]):
    """A method that explains batches of queries. A subclass sets `declaration`, and implements `explain` and `card`.

    The command line and the Python classes both instantiate it with `create`, and call `predict_step` on each batch.
    """

    batch_size = 16  # queries per call of `explain`
    memory_advice = ""  # names the settings to lower when a single query runs out of memory

    def requests(self, samples: Sequence[Sample]) -> list[Request]:
        """Predict each query's class, and select its target."""
        logits = self.predictor.predict_on_host(samples)
        return [
            self.targets.create_request(sample, source, row.numpy)
            for sample, source, row in zip(samples, get_top_classes(logits).tolist(), logits, strict=True)
        ]

    def explain(self, requests: Sequence[Request]) -> list[Result[RecordT]]:
        """Return a result for each request, in order. Skipped queries are never passed to it."""
        raise NotImplementedError

    def card(self, record: RecordT, sample: Sample, read: ReadFile) -> Card:
        """Render the sentence and images of one explanation.

        Args:
            record: A record that has measures.
            sample: The record's query.
            read: Returns the content of a file that the record names.
        """
        raise NotImplementedError

    def defer_card(self, record: RecordT, sample: Sample, read: ReadFile) -> Callable[[], Card]:
        """Return a function that returns `card(record, sample, read)`, even after the dataset's files have changed."""
        card = self.card(record, sample, read)
        return lambda: card

    def summary(self, records: Sequence[RecordT], read: ReadFile) -> dict[str, Any]:
        """Compute the run's metrics that are not sums over queries."""
        # `target=confusion` has already classified every test image.
        sample_size = None if self.settings.target == "confusion" else ACCURACY_SAMPLE_SIZE
        return self.classifier.training_metrics | self.examples.compute_accuracy(sample_size)

    def sections(self, records: Sequence[RecordT]) -> list[Section]:
        """Build additional sections for the run's report."""
        return []

    def train_networks(self) -> TrainingResult:
        """Run `task=train` on a module that has not been built. The default fine-tunes the classifier."""
        runtime = self.runtime
        classifier = self.load_model()
        require(
            not classifier.labels,
            "task=train can't fine-tune a multi-label model. Set model.fit=true for one class per image.",
        )
        require_weights(classifier)
        if not classifier.training_metrics:  # the small networks are trained when they are loaded
            # Fit the last layer first, so that large early gradients don't degrade the trunk.
            if classifier.classes not in ([], self.dataset.classes):
                classifier = classifier.with_spec(fit=True)
            # Training changes the weights in place, and the loaded model may be reused.
            classifier = copy_module(prepare_classifier(classifier, self.dataset, runtime.cache, runtime.device))
            fine_tune_classifier(
                classifier,
                self.dataset,
                runtime.store,
                runtime.device,
                self.settings.train,
                seed=self.settings.seed,
                log_curves=runtime.log_curves,
            )
        fingerprint = compute_fingerprint(classifier.strip_metadata(), create_probe_images(classifier.preprocess.size))
        files = {MODEL_FILE: serialize_classifier(classifier)}
        return TrainingResult(classifier.training_metrics, {"model": fingerprint}, files)

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        """Load the networks in each process of a multi-device run."""
        if not self.built:
            self._build_on_device(self.trainer.strategy.root_device)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Return `batch` unchanged for any `device` and `dataloader_idx`, because samples hold no tensors."""
        return batch

    def predict_step(self, batch: Sequence[Sample]) -> list[Result[RecordT]]:
        """Return a result for each query of `batch`, in order. `explain` may enable gradients where it needs them."""
        require_label(self.classifier)
        for sample in batch:
            require_supported_size(self.classifier, self.dataset, sample)
        with torch.inference_mode(False), torch.no_grad(), use_strict_float32():
            requests = self.requests(batch) if batch else []
            attempted = [request for request in requests if not request.skip]
            explain = partial(run_with_oom_retry, self.explain, hint=self.memory_advice, device=self.runtime.device)
            results = iter(explain(attempted) if attempted else [])
        return [Result(self.new_record(request)) if request.skip else next(results) for request in requests]


class DatasetMethod[SettingsT: MethodSettings, RecordT: Record](Method[SettingsT, RecordT]):
    """A method that analyzes a whole dataset, such as an audit.

    A subclass sets a `declaration` with `per_query=False`, and implements `examine`.
    """

    def check(self, scope: Scope) -> dict[str, str]:
        """Raise `UserError` if `examine` can't run. Return a hash of each extra input, such as a file that it reads."""
        return {}

    def examine(self, scope: Scope) -> Conclusion:
        """Analyze the dataset, and return the report's sections, the metrics, the records and the files."""
        raise NotImplementedError
