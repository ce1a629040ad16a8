"""The command-line interface."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from cfxlab.errors import UserError, require
from cfxlab.runs.config.catalog import CONFIG_DIR, list_experiments
from cfxlab.runs.error_messages import ThresholdNotMetError, format_error
from cfxlab.utils.console import log_message
from cfxlab.utils.secrets import redact

USAGE = """\
cfxlab shows what would have to change in an image for a classifier to predict another class.

  cfxlab +experiment=NAME [KEY=VALUE ...]   run an experiment; with no arguments, the demo
  cfxlab -m +experiment=NAME KEY=A,B,C      run a grid
  cfxlab +experiment=NAME --cfg job         show every setting
  cfxlab ... +thresholds.METRIC=VALUE       exit with status 1 if the metric is worse than the value
  cfxlab analyse SWEEP [OTHER ...]          rebuild a sweep's tables and report, with other sweeps overlaid
  cfxlab analyse RUN RUN [RUN ...]          compare runs with the first: accuracy, cues and queries
  cfxlab cache [clear [NAMESPACE ...]] [cache_dir=PATH]    show or clear the cache

Experiments:
{experiments}

Groups:
{groups}
"""

# GNU OpenMP's idle threads spin GOMP_SPINCOUNT times before they sleep, which saves a lone job most wake-ups.
OPENMP_WAIT_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}

EXIT_THRESHOLD_NOT_MET = 1
EXIT_USER_ERROR = 2
EXIT_INTERNAL_ERROR = 3
EXIT_INTERRUPTED = 128 + signal.SIGINT


class Interrupted(BaseException):
    """Raised on SIGINT instead of KeyboardInterrupt, which Lightning would catch."""


def main() -> None:
    """Run the command in `sys.argv`."""
    arguments = sys.argv[1:] or ["+experiment=demo"]
    _configure_openmp_wait_policy()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # print λ and non-ASCII paths in any locale
    with _exit_on_error():
        if {"-h", "--help"} & set(arguments):
            sys.stdout.write(_format_usage())  # a single write, so that `| head` causes no BrokenPipeError
        elif arguments[0] == "cache":
            _run_cache_command(arguments[1:])
        elif arguments[0] in ("analyse", "analyze"):
            _run_analyze_command([Path(argument).expanduser() for argument in arguments[1:]])
        else:
            _run_experiment(arguments)


def _configure_openmp_wait_policy() -> None:
    """Make torch's idle threads sleep early, unless the user has set a policy. Call it before torch is imported.

    By default they spin for milliseconds after each operation, on cores that another job's threads are waiting for.
    """
    if not OPENMP_WAIT_ENVIRONMENT.keys() & os.environ.keys():
        os.environ.update(OPENMP_WAIT_ENVIRONMENT)


def _run_analyze_command(directories: list[Path]) -> None:
    from cfxlab.runs.storage.run_directory import INFO_FILE

    require(directories, "No directory was given. Usage: cfxlab analyse SWEEP, or cfxlab analyse RUN RUN.")
    if any((directory / INFO_FILE).exists() for directory in directories):
        from cfxlab.study.comparison import compare_runs

        compare_runs(directories)
    else:
        from cfxlab.study.analysis import analyze_study

        analyze_study(directories[0], directories[1:])


def _run_experiment(arguments: list[str]) -> None:
    from cfxlab.runs.config.command import Command
    from cfxlab.runs.job import Job

    command = Command(arguments)
    job = Job()

    def run_job(config: DictConfig) -> Any:
        if command.is_sweep:
            return job.run_trial(config)
        with _exit_on_error():  # exit here, before Hydra adds its own lines to the message
            return job.run(config)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # propagate errors to `_exit_on_error`
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if command.is_sweep:
        from hydra.core.plugins import Plugins

        from cfxlab.study.sweeper import StudySweeper

        Plugins.instance().register(StudySweeper)
    sys.argv[1:] = command.arguments
    decorator = hydra.main(str(CONFIG_DIR), "config", execution_whitelist=hydra.utils.UNSAFE_DISABLE_EXECUTION_CHECKS)
    run_hydra = decorator(run_job)
    if command.prints_config:
        with redirect_stdout(io.StringIO()) as output:
            run_hydra()
        print(redact(output.getvalue()), end="")
    else:
        run_hydra()


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Exit with one line on a user error, an unmet threshold or SIGINT, and otherwise with a redacted traceback."""

    def raise_interrupted(*_: Any) -> None:
        raise Interrupted

    previous_handler = signal.signal(signal.SIGINT, raise_interrupted)
    try:
        yield
    except Interrupted:
        log_message("\nInterrupted. Run the same command again to resume.")
        sys.exit(EXIT_INTERRUPTED)
    except ThresholdNotMetError as error:
        log_message(f"Threshold not met: {error}")
        sys.exit(EXIT_THRESHOLD_NOT_MET)
    except (UserError, OSError, HydraException, OmegaConfBaseException) as error:
        message = format_error(error)
        with suppress(OSError):
            log_message(f"Error: {message}")
        sys.exit(EXIT_USER_ERROR)
    except Exception:  # a bug in cfxlab or in the user's code
        print(redact(traceback.format_exc()), file=sys.stderr, end="")
        sys.exit(EXIT_INTERNAL_ERROR)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _format_usage() -> str:
    groups = sorted(path for path in CONFIG_DIR.iterdir() if path.is_dir() and path.name not in ("experiment", "hydra"))
    options = {group.name: sorted(file.stem for file in group.glob("[!_]*.yaml")) for group in groups}
    return USAGE.format(
        experiments="\n".join(f"  {name:<20}{description}" for name, description in list_experiments().items()),
        groups="\n".join(f"  {group:<20}{', '.join(names)}" for group, names in options.items() if names),
    )


def _run_cache_command(arguments: list[str]) -> None:
    from cfxlab.utils.cache import EVICTABLE_NAMESPACES, NAMESPACES, Cache

    prefix = "cache_dir="
    cache = Cache(next((argument.removeprefix(prefix) for argument in arguments if argument.startswith(prefix)), None))
    if positional := [argument for argument in arguments if not argument.startswith(prefix)]:
        action, *namespaces = positional
        require(
            action == "clear" and set(namespaces) <= {*NAMESPACES, "all"},
            f"Invalid arguments {' '.join(positional)!r}. "
            f"Usage: cfxlab cache [clear [all | {' | '.join(NAMESPACES)}]] [cache_dir=PATH].",
        )
        for namespace in NAMESPACES if "all" in namespaces else namespaces or EVICTABLE_NAMESPACES:
            cache.clear(namespace)
    print(cache.directory)
    for namespace, size_bytes in cache.get_sizes().items():
        print(f"  {namespace:<10}{size_bytes / 1e6:>10,.1f} MB")
