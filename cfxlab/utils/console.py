"""Log messages and progress bars to standard error."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from tqdm.auto import tqdm

from cfxlab.utils.secrets import redact

PROGRESS_DELAY_SECONDS = 1
TERMINAL_REFRESH_SECONDS = 0.2
LOG_FILE_REFRESH_SECONDS = 10

# Markup is disabled because messages contain class names and file names.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_message(message: str) -> None:
    """Print `message` with its secrets redacted."""
    console.print(redact(message))


def create_progress_bar(label: str, total: int, done: int = 0) -> tqdm:
    """Create a progress bar with `label` that counts from `done` to `total`. It appears only after one second."""
    refresh_seconds = TERMINAL_REFRESH_SECONDS if console.is_terminal else LOG_FILE_REFRESH_SECONDS
    return tqdm(desc=label, total=total, initial=done, delay=PROGRESS_DELAY_SECONDS, mininterval=refresh_seconds)


def track_progress[T](label: str, items: Iterable[T], total: int) -> Iterable[T]:
    """Yield `items` while a progress bar with `label` counts them up to `total`."""
    with create_progress_bar(label, total) as progress_bar:
        for item in items:
            yield item
            progress_bar.update()


@contextmanager
def silence_loggers(*loggers: logging.Logger) -> Iterator[None]:
    """Set the level of other libraries' `loggers` to ERROR within the context."""
    previous_levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, previous_levels, strict=True):
            logger.setLevel(level)
