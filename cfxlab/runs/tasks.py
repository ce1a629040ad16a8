"""Takes a run from its config to its report: explains queries, examines a dataset, or trains networks."""

import functools
import platform
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from cfxlab.core.conclusion import Scope
from cfxlab.core.method import DatasetMethod, Method, QueryMethod
from cfxlab.core.metrics import FLIP_RATE
from cfxlab.core.records import MODEL_FILE, Record, Status, summarize_records
from cfxlab.core.runtime import LazyFactory, ObjectCache, Runtime
from cfxlab.data.base import Sample
from cfxlab.data.synsets import get_synset_id
from cfxlab.errors import require
from cfxlab.models.classifier import Classifier
from cfxlab.models.fingerprint import Fingerprint
from cfxlab.models.labels import NO_CLASS, map_label_names
from cfxlab.report.metrics import list_metrics
from cfxlab.report.page import Section
from cfxlab.report.predictions import PREDICTIONS_FILE
from cfxlab.report.run import RunReport, select_records_to_render
from cfxlab.report.tracking import TrackedRun
from cfxlab.runs.config.run_config import RunConfig
from cfxlab.runs.error_messages import ThresholdNotMetError
from cfxlab.runs.evaluation import SplitEvaluator, select_queries
from cfxlab.runs.loop import explain_queries
from cfxlab.runs.storage.identity import flatten_config
from cfxlab.runs.storage.inputs import InputHashes
from cfxlab.runs.storage.migration import compute_config_hash
from cfxlab.runs.storage.run_directory import METRICS_FILE, NEW_DIRECTORY_HINT, REPORT_FILE, RunDirectory, RunInfo
from cfxlab.runs.storage.source_hash import compute_source_hash
from cfxlab.runs.thresholds import HEADER, check_thresholds, describe_failures, validate_thresholds
from cfxlab.utils.console import log_message
from cfxlab.utils.secrets import redact_settings


class Task:
    """Starts or resumes a run. It writes nothing to a directory with stored results until it has validated them.

    Args:
        run_config: The validated config.
        directory: The run's directory.
        objects: The datasets and networks that earlier trials loaded.
        logger: The instantiated `logger` group.
        experiment_name: The name of the experiment.
        sweep_name: The name of the sweep that the run is a trial of, if any.
        input_overrides: The overrides that pass this run's model and dataset to another command.
    """

    def __init__(
        self,
        run_config: RunConfig,
        directory: RunDirectory,
        objects: ObjectCache,
        logger: Any,
        *,
        experiment_name: str,
        sweep_name: str | None,
        input_overrides: Sequence[str] = (),
    ) -> None:
        self.run_config = run_config
        self.options = run_config.run
        self.directory = directory
        self.objects = objects
        self.logger = logger
        self.sweep_name = sweep_name
        self.input_overrides = input_overrides
        self.info = RunInfo(
            name=experiment_name,
            config=redact_settings(run_config.config),
            seed=run_config.settings.seed,
            versions=_get_versions(),
        )
        self.stored_info: RunInfo | None = None  # the run.json of the run that is being resumed
        self._tracked_run: TrackedRun | None = None
        self._pending_curves: list[Mapping[str, float]] = []  # buffered until the W&B run starts
        self._exit_stack = ExitStack()  # holds the directory's lock and the W&B run

    def run(self) -> dict[str, Any]:
        """Run the task and write its results.

        Returns:
            What a sweep stores for a trial: `metrics`, the `digests` of its inputs, a hash of the settings that select
            those inputs (`sources`), and `seconds`. A dry run returns an empty dict.

        Raises:
            ThresholdNotMetError: After all results are written, if the run is not a trial and fails a threshold.
        """
        start_time = time.perf_counter()
        with self._exit_stack:
            if not self.options.dry_run:
                self._exit_stack.enter_context(self.directory.acquire_lock())
            self.stored_info = self.directory.read_info()
            if self.stored_info:
                self.info.id = self.stored_info.id
                self.info.seconds = self.stored_info.seconds
            elif not self.options.dry_run:
                self._start_tracking()  # immediately, so that training curves are logged live
            runtime = self.run_config.create_runtime(
                self.objects,
                memory_gb=self.options.memory_gb,
                is_sweep=bool(self.sweep_name),
                log_curves=self._log_curves,
            )
            self._restore_default_fit(runtime)
            self.info.device = str(runtime.device)
            self.info.working_folder = str(Path.cwd())

            if self.options.task == "train":
                report = self._train_networks(runtime)
            elif self.run_config.declaration.per_query:
                report = self._explain_queries(runtime)
            else:
                report = self._examine_dataset(runtime)
            if report is None:
                return {}
            self.info.seconds += time.perf_counter() - start_time
            self.info.metrics = list_metrics(report.metrics, report.catalog)
            self.directory.write_json(METRICS_FILE, report.metrics)
            self.directory.write_info(self.info)
            self._start_tracking().log_report(report, self.info.seconds)
        if not self.sweep_name:  # a sweep checks its trials together, since it can be repeated with other thresholds
            checks = check_thresholds(self.options.thresholds, report.metrics, report.catalog)
            report.thresholds = Section("Thresholds", header=HEADER, rows=[check.format_row() for check in checks])
        # The report is written last, because it marks the run as finished.
        self.directory.write(REPORT_FILE, report.render_html(self.info.name, flatten_config(self.info.config)))
        if not self.sweep_name:
            report.print_summary()
            print(f"Report: {self.directory.path / REPORT_FILE}")
            if failures := describe_failures(checks):
                raise ThresholdNotMetError(f"{failures}.")
        return {
            "metrics": report.metrics,
            "digests": self.info.digests,
            "sources": self._hash_input_settings(),
            "seconds": self.info.seconds,
        }

    def _restore_default_fit(self, runtime: Runtime) -> None:
        """Resume with a fitted last layer if the run began with one, as releases up to 0.4 did on ImageNet's ids."""
        settings = self.run_config.settings
        if not self.stored_info or not any(map(get_synset_id, runtime.dataset.classes)):
            return
        has_dataset_classes = all(label == name for label, name in (self.stored_info.true_classes or {}).items())
        if has_dataset_classes and isinstance(settings.model, LazyFactory):
            model = LazyFactory(f"{settings.model.key} fitted", functools.partial(_create_fitted_model, settings.model))
            self.run_config.settings = replace(settings, model=model)

    def _explain_queries(self, runtime: Runtime) -> RunReport | None:
        """Explain the queries that have no record yet, and report on all. A dry run returns None after validation."""
        directory = self.directory
        queries = select_queries(runtime, self.options, self.run_config.settings.seed)
        method = cast(QueryMethod, self._create_method(runtime))
        evaluator = SplitEvaluator(method, self.options)
        hashes = {"keypoints": runtime.dataset.keypoint_digest}
        if self.options.image:
            hashes["image"] = runtime.dataset.get_content_hash(queries[0])
        self._validate_inputs(runtime, hashes, method.fingerprints)
        require(
            self.stored_info or not directory.journal_path.exists(),
            f"{directory.path} holds results with no run.json. {NEW_DIRECTORY_HINT}",
        )
        finished: dict[str, Record] = directory.read_records(method.declaration.record)
        if self.options.dry_run:
            return None

        if self.options.queries == "errors":
            queries = evaluator.select_errors()
        self._start_tracking()
        self._record_classifier(method)
        if finished:
            directory.write_journal(finished.values())  # drops a truncated last line
        directory.write_info(self.info)
        if any(sample.id not in finished for sample in queries):
            if finished:
                log_message(f"Resuming after {len(finished)} finished queries.")
            else:
                directory.write_journal([])
            explain_queries(method, queries, directory, finished_ids=set(finished), device_count=self.options.devices)
            finished = directory.read_records(method.declaration.record)
        records = [finished[sample.id] for sample in queries] + self._create_corrupt_image_records(method)
        directory.write_journal(records)
        return self._build_query_report(method, evaluator, queries, records)

    def _examine_dataset(self, runtime: Runtime) -> RunReport | None:
        """Run a method on the whole dataset, and report its conclusion. A dry run returns None after validation."""
        dataset = runtime.dataset
        query = None if self.options.image is None else dataset.create_query_sample(self.options.image)
        method = cast(DatasetMethod, self._create_method(runtime))
        scope = Scope(
            limit=self.options.limit,
            photo=query,
            pictures=self.options.pictures,
            folder=self.directory.path,
            inputs=self.input_overrides,
        )
        hashes = method.check(scope) | ({"image": dataset.get_content_hash(query)} if query else {})
        self._validate_inputs(runtime, hashes, method.fingerprints)
        if self.options.dry_run:
            return None

        self._start_tracking()
        conclusion = method.examine(scope)
        self._record_classifier(method)
        # Written only now, so that a command that `examine` rejects can be corrected and rerun in this directory.
        self.directory.write_info(self.info)
        self.directory.write_all(conclusion.files)
        records = [*conclusion.records, *self._create_corrupt_image_records(method)]
        self.directory.write_journal(records)
        record_metrics = summarize_records(records, method.catalog)
        return RunReport(
            metrics=_count_statuses(records) | record_metrics | conclusion.metrics,
            catalog=method.catalog,
            notes=_describe_classifier(method),
            conclusion=conclusion,
        )

    def _train_networks(self, runtime: Runtime) -> RunReport | None:
        """Train the method's networks and store their files. A dry run returns None after validation."""
        catalog = self.run_config.declaration.create_catalog()
        validate_thresholds(self.options.thresholds, catalog)
        self._validate_inputs(runtime, {}, {})  # fail before training
        if self.options.dry_run:
            return None
        method = cast(QueryMethod, self.run_config.method_class(self.run_config.settings, runtime))
        result = method.train_networks()
        self._validate_inputs(runtime, {}, result.fingerprints)
        for name, content in result.files.items():
            self.directory.write(name, content)
        if MODEL_FILE in result.files:
            log_message(f"The trained classifier is in {self.directory.path / MODEL_FILE}, for model.checkpoint.")
        return RunReport(metrics=dict(result.metrics), catalog=catalog, introduction="Training has finished.")

    def _create_method(self, runtime: Runtime) -> Method[Any, Any]:
        """Load the method, and validate the thresholds against its metrics, which now include the user's."""
        method = self.run_config.method_class.create(self.run_config.settings, runtime)
        validate_thresholds(self.options.thresholds, method.catalog)
        return method

    def _create_corrupt_image_records(self, method: Method[Any, Any]) -> list[Record]:
        """Create a skipped record for each image of the dataset that could not be decoded."""
        reasons = {} if self.options.image or self.options.queries == "errors" else method.dataset.damaged
        return [method.declaration.record(query=query, reason=reason) for query, reason in sorted(reasons.items())]

    def _record_classifier(self, method: Method[Any, Any]) -> None:
        classifier = method.classifier
        self.info.preprocessing = vars(classifier.preprocess) | {"origin": classifier.spec.preprocess_origin}
        self.info.true_classes = map_label_names(method.dataset.classes, classifier.classes)

    def _build_query_report(
        self,
        method: QueryMethod[Any, Any],
        evaluator: SplitEvaluator,
        queries: Sequence[Sample],
        records: list[Record],
    ) -> RunReport:
        """Write `predictions.csv`, and build the report on the `records` of `queries`."""
        read_file = self.directory.read_file
        run_metrics, predictions = evaluator.evaluate(method.summary(records, read_file))
        if predictions:
            self.directory.write(PREDICTIONS_FILE, predictions)
        samples = {sample.id: sample for sample in queries}
        for record in records:
            # Releases up to 0.4 did not store this, and a run that they began may be resumed.
            if record.is_correct is None and record.source is not None:
                true_label = evaluator.get_true_label(samples[record.query])
                if true_label != NO_CLASS:
                    record.is_correct = method.classifier.classes[true_label] == record.source
        rendered_records = select_records_to_render(records, self.options.pictures)
        return RunReport(
            metrics=_count_statuses(records) | run_metrics | summarize_records(records, method.catalog),
            catalog=method.catalog,
            records=records,
            cards=[method.card(record, samples[record.query], read_file) for record in rendered_records],
            sections=method.sections(records),
            notes=_describe_classifier(method),
            introduction=evaluator.describe_errors() if self.options.queries == "errors" else "",
        )

    def _validate_inputs(
        self, runtime: Runtime, hashes: dict[str, str], fingerprints: Mapping[str, Fingerprint]
    ) -> None:
        """Reject data, code or networks that differ from the stored run's, and record their hashes in `info`."""
        code_hash = compute_source_hash(self.run_config.config)
        data_hashes = {"data": runtime.dataset.digest, **runtime.dataset.annotation_hashes}
        inputs = InputHashes({**data_hashes, **hashes, "code": code_hash}, fingerprints)
        if self.stored_info:
            inputs.require_unchanged(self.stored_info, self.directory)
        inputs.record_in(self.info)

    def _hash_input_settings(self) -> str:
        """Hash the settings that select the data, networks and code. Trials with equal hashes need equal inputs."""
        config = self.info.config
        lazy_groups = [name for name, value in vars(self.run_config.settings).items() if isinstance(value, LazyFactory)]
        targets = [value for key, value in flatten_config(config).items() if key.endswith("_target_")]
        return compute_config_hash(
            [config[name] for name in ("dataset", "image", "task", *lazy_groups)],
            targets,
            self.options.task == "train" and config,
        )

    def _start_tracking(self) -> TrackedRun:
        """Start the W&B run unless it is already running, and return it."""
        if self._tracked_run is not None:
            return self._tracked_run
        tracked_run: TrackedRun = self._exit_stack.enter_context(
            self.logger.open(
                self.directory,
                self.info.id,
                name=f"{self.info.name} {self.directory.path.name}",
                config=self.info.config,
                group=self.sweep_name,
                job_type="trial" if self.sweep_name else "run",
            )
        )
        self._tracked_run = tracked_run
        for point in self._pending_curves:
            tracked_run.log_curves(point)
        return tracked_run

    def _log_curves(self, point: Mapping[str, float]) -> None:
        if self._tracked_run:
            self._tracked_run.log_curves(point)
        else:
            self._pending_curves.append(point)


def _create_fitted_model(factory: LazyFactory, context: Mapping[str, Any]) -> Any:
    """Create the model of `factory`, with its default of fitting the last layer made mandatory."""
    model = factory.create(context)
    is_fit_optional = isinstance(model, Classifier) and model.spec.is_fit_optional
    return model.with_spec(is_fit_optional=False) if is_fit_optional else model


def _count_statuses(records: Sequence[Record]) -> dict[str, Any]:
    """Return the first entries of every metrics.json: the counts, and a placeholder for the flip rate."""
    counts = Counter(record.status for record in records)
    return {"queries": len(records), **{status.value: counts[status] for status in Status}, FLIP_RATE.name: None}


def _describe_classifier(method: Method[Any, Any]) -> dict[str, str]:
    """Return the report's notes on the classifier's preprocessing and fitted last layer."""
    classifier = method.classifier
    notes = {"Preprocessing used": f"{classifier.describe_preprocessing()} ({classifier.spec.preprocess_origin})"}
    if classifier.fit_provenance and classifier.fit_provenance.sample_description:
        notes["Last layer fitted on"] = classifier.fit_provenance.sample_description
    return notes


@functools.cache
def _get_versions() -> dict[str, str]:
    packages = ("cfxlab", "torch", "torchvision", "timm", "lightning", "numpy", "pillow", "hydra-core", "optuna")
    return {"python": platform.python_version()} | {package: version(package) for package in packages}
