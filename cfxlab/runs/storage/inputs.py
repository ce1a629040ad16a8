"""Records the hashes of a run's inputs, and rejects resuming after any of them has changed."""

from collections.abc import Mapping
from dataclasses import dataclass

from cfxlab.errors import require
from cfxlab.models.fingerprint import Fingerprint
from cfxlab.runs.storage.run_directory import NEW_DIRECTORY_HINT, RunDirectory, RunInfo


@dataclass
class InputHashes:
    """Everything that results depend on besides the settings."""

    hashes: dict[str, str]  # of the images, the keypoints and the user's code
    fingerprints: Mapping[str, Fingerprint]  # of the networks, by config group

    def record_in(self, info: RunInfo) -> None:
        """Set `info.digests` and `info.responses`."""
        info.digests = self.hashes | {name: fingerprint.weights for name, fingerprint in self.fingerprints.items()}
        info.responses = {name: list(fingerprint.response) for name, fingerprint in self.fingerprints.items()}

    def require_unchanged(self, stored: RunInfo, directory: RunDirectory) -> None:
        """Reject inputs that differ from those recorded in `stored`, the `run.json` of `directory`."""
        changed = [name for name, value in self.hashes.items() if stored.digests.get(name, value) != value]
        for name, fingerprint in self.fingerprints.items():
            stored_fingerprint = Fingerprint(stored.digests.get(name, ""), "", tuple(stored.responses.get(name, ())))
            if not fingerprint.matches(stored_fingerprint):
                changed.append(name)
        require(
            not changed, f"The {' and '.join(changed)} changed since {directory.path} was written. {NEW_DIRECTORY_HINT}"
        )
