"""Compare the effect of each cue in two runs, from the `findings.json` of an audit or the `repair.json` of a repair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cfxlab.core.metrics import SHARE, Metric
from cfxlab.data.names import format_class_name
from cfxlab.errors import UserError, summarize_error
from cfxlab.report.metrics import format_signed, format_value
from cfxlab.runs.storage.loader import Run

FINDINGS_FILE = "findings.json"
REPAIR_FILE = "repair.json"
NOT_TESTED = "not tested"
MEASURES = (
    Metric("effect", "Effect", unit=SHARE),
    Metric("logit_effect", "Log-odds"),
    Metric("added", "Effect of adding it", unit=SHARE),
    Metric("removed", "Effect of removing it", unit=SHARE),
)

type Estimate = tuple[float, float | None, float | None]  # a value and its 95% bounds


@dataclass(frozen=True, kw_only=True)
class CueEffect:
    """What one run measured of one cue."""

    id: str
    class_name: str
    cue_hash: str | None  # equal for the same saved cue in two runs; None in releases up to 0.4
    estimates: Mapping[str, Estimate]  # by the name of each of `MEASURES` that has a value
    description: str = ""
    is_significant: bool | None = None  # None in a repair, which makes no such test
    is_ignored: bool = False  # whether a repair trained the model to ignore it


type CuePair = tuple[CueEffect | None, CueEffect | None]  # in the baseline and in the other run; None if not tested


def has_same_input_model(first: Run, second: Run) -> bool:
    """Return whether the runs `first` and `second` loaded the same weights."""
    return first.info.digests.get("model") == second.info.digests.get("model")


def has_cues(run: Run) -> bool:
    """Return whether `run` is a finished audit or repair."""
    return _is_repair(run) or _is_audit(run)


class CueComparison:
    """The cues of two runs, paired where they are the same saved cue.

    Args:
        baseline_name: The display name of `baseline`.
        baseline: The first run.
        name: The display name of `run`.
        run: The run that is compared with it.
    """

    def __init__(self, baseline_name: str, baseline: Run, name: str, run: Run) -> None:
        self.baseline_name = baseline_name
        self.baseline = baseline
        self.name = name
        first = _read_cues(baseline)
        second = _read_cues(run)
        shares_ids = _get_audit_paths(baseline) & _get_audit_paths(run)

        def is_same_cue(old: CueEffect, new: CueEffect) -> bool:
            if old.cue_hash and new.cue_hash:
                return (old.cue_hash, old.class_name) == (new.cue_hash, new.class_name)
            return bool(shares_ids) and (old.id, old.class_name) == (new.id, new.class_name)

        def pair_cues(olds: Sequence[CueEffect], news: Sequence[CueEffect]) -> list[CuePair]:
            pairs: list[CuePair] = [(old, next((new for new in news if is_same_cue(old, new)), None)) for old in olds]
            return pairs + [(None, new) for new in news if not any(is_same_cue(old, new) for old in olds)]

        if _is_repair(baseline) == _is_repair(run) or not has_same_input_model(baseline, run):
            self.pairs = pair_cues(first, second)
            return
        # The repair measured the other run's model too, with the same images and edits, so that estimate is used.
        repair, audited = (run, first) if _is_repair(run) else (baseline, second)
        originals = [
            replace(cue, description=finding.description if finding else "", is_ignored=False)
            for cue, finding in pair_cues(_read_cues(repair, "before"), audited)
            if cue
        ]
        untested: list[CuePair] = [pair for pair in pair_cues(audited, originals) if pair[1] is None]
        if repair is run:
            self.pairs = [*zip(originals, second, strict=True), *untested]
        else:
            self.pairs = [*zip(first, originals, strict=True), *((new, old) for old, new in untested)]

    def build_rows(self) -> list[list[str]]:
        """Return a row for each cue and measure: run, cue, class, measure, both estimates, difference and note."""
        rows = []
        for old, new in self.pairs:
            cues = [cue for cue in (old, new) if cue]
            description = next((cue.description for cue in cues if cue.description), "")
            title = " ".join(filter(None, ["/".join(dict.fromkeys(cue.id for cue in cues)), description]))
            note = self._format_note(old, new)
            for metric in MEASURES:
                before, after = (cue.estimates.get(metric.name) if cue else None for cue in (old, new))
                if before or after:
                    cells = [_format_estimate(cue, metric) for cue in (old, new)]
                    difference = format_signed(after[0] - before[0], metric) if before and after else ""
                    class_name = format_class_name(cues[0].class_name)
                    rows.append([self.name, title, class_name, metric.label, *cells, difference, note])
                    note = ""
        return rows

    def describe(self) -> list[str]:
        """Return a sentence on the strongest cue that both runs measured, and one on those that a run did not test."""
        sentences = []
        shared = [
            (old, metric, old.estimates[metric.name][0], new.estimates[metric.name][0])
            for old, new in self.pairs
            for metric in MEASURES
            if old and new and metric.unit == SHARE and metric.name in old.estimates.keys() & new.estimates.keys()
        ]
        if shared:
            cue, metric, before, after = max(shared, key=lambda entry: abs(entry[2]))
            sentences.append(
                f"The largest effect of a cue that both tested is {format_value(before, metric)} in "
                f"{self.baseline_name} ({cue.id}), and that effect is {format_value(after, metric)} in {self.name}."
            )
            cue, metric, _, largest = max(shared, key=lambda entry: abs(entry[3]))
            if abs(largest) > abs(after):
                sentences.append(f"The largest in {self.name} is {format_value(largest, metric)} ({cue.id}).")
        untested_count = sum(new is None for _, new in self.pairs)
        if untested_count and _is_audit(self.baseline):
            sentences.append(
                f"{self.name} did not test {untested_count} of the cues of {self.baseline_name}. To test them on its "
                f"model, run +experiment=audit audit={self.baseline.directory.path}."
            )
        return sentences

    def _format_note(self, old: CueEffect | None, new: CueEffect | None) -> str:
        if new and new.is_ignored:
            return "the repair was told to ignore it"
        if not new or new.is_significant is None:
            return ""
        if old and old.is_significant:
            return "still significant" if new.is_significant else "no longer significant"
        return f"{'significant' if new.is_significant else 'not significant'} in {self.name}"


def _format_estimate(cue: CueEffect | None, metric: Metric) -> str:
    if cue is None:
        return NOT_TESTED
    value, low, high = cue.estimates.get(metric.name, (None, None, None))
    interval = "" if low is None else f" [{format_value(low, metric)}, {format_value(high, metric)}]"
    return format_value(value, metric) + interval


def _is_audit(run: Run) -> bool:
    return FINDINGS_FILE in run.declaration.files and (run.directory.path / FINDINGS_FILE).is_file()


def _is_repair(run: Run) -> bool:
    return REPAIR_FILE in run.declaration.files and (run.directory.path / REPAIR_FILE).is_file()


def _get_audit_paths(run: Run) -> set[Path]:
    """Return the directory of `run` and that of the audit whose cues it loaded. Those share their cues' ids."""
    paths = [run.directory.path]
    if source := run.config.get("audit"):
        paths.append(Path(run.info.working_folder, Path(str(source)).expanduser()))
    return {path.resolve() for path in paths}


def _read_cues(run: Run, stage: str = "after") -> list[CueEffect]:
    """Read the cues that `run` tested. In a repair, `stage` selects the model: "before" or "after"."""
    is_repair = _is_repair(run)
    name = REPAIR_FILE if is_repair else FINDINGS_FILE
    content = run.directory.read_json(name) if has_cues(run) else {}
    try:
        if is_repair:
            return [_parse_cue(entry, entry[stage], is_ignored=entry.get("ignored", True)) for entry in content["cues"]]
        return [
            _parse_cue(entry, _get_finding_estimates(entry), is_significant=key == "findings")
            for key in ("findings", "not_significant")
            for entry in content.get(key, ())
        ]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{run.directory.path / name} is corrupt ({summarize_error(error)}).") from error


def _get_finding_estimates(entry: Mapping[str, Any]) -> dict[str, list[Any]]:
    names = ("effect", "logit_effect")
    return {name: [entry.get(name + suffix) for suffix in ("", "_low", "_high")] for name in names}


def _parse_cue(entry: Mapping[str, Any], estimates: Mapping[str, Sequence[Any] | None], **flags: bool) -> CueEffect:
    parsed: dict[str, Estimate] = {}
    for metric in MEASURES:
        value, low, high = (
            None if number is None else float(number) for number in estimates.get(metric.name) or [None] * 3
        )
        if value is not None:
            parsed[metric.name] = value, low, high
    # A name comes from an image-text model, so it is marked as a guess.
    details = filter(None, [entry.get("kind"), entry.get("name") and f'perhaps "{entry["name"]}"'])
    description = ", ".join(map(str, details))
    return CueEffect(
        id=str(entry["id"]),
        class_name=str(entry["class"]),
        cue_hash=entry.get("cue_hash"),
        estimates=parsed,
        description=description and f"({description})",
        **flags,
    )
