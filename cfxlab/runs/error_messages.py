"""Formats an error as one line with its cause and its fix."""

import errno
import re

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException, ValidationError

from cfxlab.errors import UserError, format_suggestion, summarize_error
from cfxlab.utils.secrets import redact

_DISK_SPACE_HINT = "Free some space, then run the same command again; finished work is kept."
_PERMISSION_HINT = "Check its permissions, or set hydra.run.dir and cache_dir to writable directories."
# The hint for each `errno` that is caused by the environment.
ERRNO_HINTS: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _DISK_SPACE_HINT),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR), _PERMISSION_HINT),
}


class ThresholdNotMetError(Exception):
    """All results have been written, and a metric is worse than its value in `thresholds`."""


def is_environment_error(error: Exception) -> bool:
    """Return whether `error` is caused by the environment, such as a full disk, and not by the settings."""
    return isinstance(error, OSError) and error.errno in ERRNO_HINTS


def format_error(error: Exception) -> str:
    """Return a one-line message for `error`, with secrets redacted."""
    if isinstance(error, OSError) and error.strerror:
        location = f": {error.filename}" if error.filename else ""
        message = f"{error.strerror}{location}. {ERRNO_HINTS.get(error.errno, '')}".strip()
    elif isinstance(error, OmegaConfBaseException | HydraException):
        message = _format_config_error(error)
    else:
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {summarize_error(error)}"
    return redact(message)


def _format_config_error(error: Exception) -> str:
    """Rephrase a common Hydra or OmegaConf error. For any other, return its first two lines."""
    if isinstance(error, MissingMandatoryValue):
        return f"This experiment needs a value for {error.full_key}. Add {error.full_key}=... to the command."
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        suggestion = format_suggestion(option, error.options or [])
        extra = " It comes with an extra, such as pip install '.[joblib]'." if group == "hydra/launcher" else ""
        return f"There is no {group} {option!r}.{suggestion}{extra} --help lists the choices."
    if match := re.search(r"Could not override '([^']+)'", str(error)):
        if match[1].startswith("thresholds."):
            return f"A threshold is added with a plus sign, as in +{match[1]}=VALUE."
        return f"There is no setting {match[1]!r} in this experiment. Add --cfg job to list its settings."
    for cause in (error, error.__cause__ or error.__context__):
        if isinstance(cause, ValidationError):
            return f"{cause.full_key} has the wrong type: {summarize_error(cause)}."
        if isinstance(cause, ConfigKeyError) and cause.full_key:
            group = cause.full_key.split(".")[0]
            return f"The experiment sets {cause.full_key}, which this {group} lacks. Start from another experiment."
    return " ".join(line.strip() for line in str(error).splitlines()[:2] if not line.startswith("See http"))
