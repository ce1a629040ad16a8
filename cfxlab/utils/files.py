"""Write files atomically, read text in common encodings, and download files."""

import hashlib
import json
import uuid
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from cfxlab.errors import UserError, require, summarize_error
from cfxlab.utils.console import silence_loggers
from cfxlab.utils.secrets import redact

MAX_TEXT_BYTES = 1 << 30
MAX_DOWNLOAD_NAME_LENGTH = 100  # characters of the URL's file name that the local name keeps
PARTIAL_SUFFIX = ".partial"  # of a file that is still being written


def encode_content(content: bytes | str) -> bytes:
    """Return `content` as bytes. Text is encoded as UTF-8, with lone surrogates escaped."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_atomic(path: Path, content: bytes | str) -> None:
    """Write `content` to `path` so that a reader sees the old file or the new one, even if the writer is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        partial_path.write_bytes(encode_content(content))
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def read_text(path: Path) -> str:
    """Read a text file that is encoded in UTF-8, UTF-16 or Windows-1252."""
    import charset_normalizer

    require(path.is_file(), f"There is no file at {path}.")
    require(path.stat().st_size <= MAX_TEXT_BYTES, f"{path} is over the limit of 1 GiB for a text file.")
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1, preemptive_behaviour=False).best()
    require(text is not None, f"{path} is not text. Save it as UTF-8.")
    return str(text)


def read_json(path: Path) -> Any:
    """Parse a JSON file in any encoding that `read_text` supports."""
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {summarize_error(error)}") from error


def fetch_file(source: str | Path, directory: Path | None = None, checksum: str | None = None) -> Path:
    """Return the local path of `source`, downloading it on first use.

    Args:
        source: A path, an `hf://owner/repo/file` name or an HTTP(S) URL.
        directory: The directory that a URL is downloaded to. It defaults to the user's cache directory.
        checksum: The expected hash of a URL's file, in Pooch's format, such as `md5:HEX`.
    """
    location = str(source)
    try:
        if location.startswith("hf://"):
            from huggingface_hub import hf_hub_download

            owner, repository, file_name = location.removeprefix("hf://").split("/", 2)
            return Path(hf_hub_download(f"{owner}/{repository}", file_name))
        if location.lower().startswith(("http://", "https://")):
            return _download_url(location, directory, checksum)
    except Exception as error:
        # The exception is not chained, since its traceback would print the unredacted URL.
        cause = summarize_error(Exception(redact(str(error), location)))
        raise UserError(
            f"Could not download {redact(location, location)} ({cause}). "
            "Run again, or download it manually and pass its path."
        ) from None
    path = Path(location).expanduser()
    require(path.is_file(), f"There is no file at {redact(location)}.")
    return path


def _download_url(url: str, directory: Path | None, checksum: str | None) -> Path:
    import pooch

    # By default, Pooch logs the URL and derives the file name from all of it, including any secret in its query.
    url_name = PurePosixPath(urlsplit(url).path).name[-MAX_DOWNLOAD_NAME_LENGTH:]
    file_name = f"{hashlib.md5(url.encode()).hexdigest()}-{url_name}"
    with silence_loggers(pooch.get_logger()):
        return Path(pooch.retrieve(url, checksum, file_name, directory or pooch.os_cache("cfxlab"), progressbar=True))
