"""Keep passwords, tokens and signatures out of files and terminal output.

A secret is the user name, password or query of a URL, or the value of a key with a name such as `api_key`.
The command line replaces each with a numbered placeholder before Hydra parses it, and stores the plaintext in an
environment variable, which a launcher's workers inherit. The plaintext is restored only in the arguments of the object
that needs it.

`hide_secrets` masks reversibly, and `reveal_secrets` reverses it. The `redact` functions mask irreversibly.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

MASK = "***"
SECRETS_ENV_VAR = "CFXLAB_SECRETS"  # the hidden secrets in order, as a hex-encoded JSON list
MIN_REDACTED_LENGTH = 4  # a shorter secret would match ordinary words

type MaskFunction = Callable[[str], str]  # maps a secret to its replacement

_PLACEHOLDER = re.compile(r"\*\*\*(\d+)\*\*\*")
_INTERPOLATION = re.compile(r"(\$\{[^}]*\})")  # of another setting, or of an environment variable
# A URL within a text ends at a space, at a comma before another URL, or at closing punctuation.
_URL = re.compile(r"[A-Za-z][\w+.-]{0,30}://(?:(?!,['\"]?[\w+]+://)[^\s\"])*[^\s'\",.:)\]}]")
# Up to the last @. A password may contain any character, so the alternatives are: no ? in it, no password, no / in it.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/?@]*:[^?]*|[^/?]*|[^/?@]*:[^/]*)(?=@)")
_QUERY = re.compile(r"(?<=[?#]).+", re.S)
_SECRET_KEY = re.compile(
    r"(password|passwd|secret|token|(api|access|secret|private)[_-]?key|credentials?|signature)(\.|$)", re.I
)
_TRANSFORMER_TOKEN_KEY = re.compile(r"(cls|class|dist|mask|reg|pad|bos|eos)_?token", re.I)  # not a secret
# A key, or one value, of a dictionary or list in Hydra's override grammar.
_KEY_OR_VALUE = re.compile(
    r"""(?P<key>[\w-]+\s*:(?!//))|'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|(?:\$\{[^}]*\}|[^\s,\[\]{}])+"""
)


def redact(text: str, *urls: str) -> str:
    """Mask in `text` the secrets of any URL that it contains, those of `urls`, and all hidden secrets."""
    secrets = _read_hidden_secrets()

    def collect_secret(secret: str) -> str:
        secrets.append(secret)
        return MASK

    for url in urls:
        _mask_url(url, collect_secret)
    # A library may quote the password without the user name, or percent-decode it.
    fragments = {fragment for secret in secrets for fragment in (secret, secret.partition(":")[2])}
    variants = {variant for fragment in fragments for variant in (fragment, unquote(fragment))}
    for variant in sorted(variants, key=len, reverse=True):
        if len(variant) >= MIN_REDACTED_LENGTH:
            text = text.replace(variant, MASK)
    return _PLACEHOLDER.sub(MASK, _URL.sub(lambda match: _mask_url(match[0], lambda _: MASK), text))


def redact_settings(settings: Any) -> Any:
    """Return a copy of nested `settings` with all secrets masked, which is safe to store or print."""
    return _map_values(settings, "", lambda key, value: _mask_value(key, value, lambda _: MASK))


def hide_secrets(key: str, value: Any) -> Any:
    """Return a copy of the setting `value` at `key`, with placeholders for its secrets.

    `reveal_secrets` can restore them in this process and in its child processes.
    """
    return _map_values(value, key, lambda leaf_key, leaf: _mask_value(leaf_key, leaf, _register_secret))


def reveal_secrets(settings: Any) -> Any:
    """Return a copy of nested `settings` with each placeholder replaced by its secret."""
    secrets = _read_hidden_secrets()

    def get_secret(match: re.Match[str]) -> str:
        index = int(match[1])
        return secrets[index] if index < len(secrets) else match[0]

    return _map_values(
        settings, "", lambda _, value: _PLACEHOLDER.sub(get_secret, value) if isinstance(value, str) else value
    )


def hide_override_secrets(override: str) -> str:
    """Return the command-line `override`, of the form `key=value`, with placeholders for its secrets."""
    key, separator, value = override.partition("=")
    seen_keys = [key]  # the keys of a dictionary value are appended as they are parsed

    def hide_token(token: str, dotted_key: str) -> str:
        is_quoted = len(token) > 1 and token[0] == token[-1] in "'\""
        text = token[1:-1].replace("\\" + token[0], token[0]) if is_quoted else token
        masked = text if text.lower() in ("", "null", "true", "false") else hide_secrets(dotted_key, text)
        return token if masked == text else f"'{masked}'"

    def hide_nested_token(match: re.Match[str]) -> str:
        if match["key"]:
            seen_keys.append(match["key"].rstrip(": "))
            return match[0]
        # Nesting is not tracked, so every value after a `credentials` key counts as secret.
        enclosing_keys = [name for name in seen_keys if name is key or "credential" in name.lower()]
        return hide_token(match[0], ".".join([*enclosing_keys, seen_keys[-1]]))

    if not separator:
        return override
    if value.startswith(("{", "[")):
        return f"{key}={_KEY_OR_VALUE.sub(hide_nested_token, value)}"
    if value.count("://") > 1:  # a sweep over several URLs
        return f"{key}={_URL.sub(lambda match: hide_secrets(key, match[0]), value)}"
    return f"{key}={hide_token(value, key)}"


def _read_hidden_secrets() -> list[str]:
    return json.loads(bytes.fromhex(os.environ.get(SECRETS_ENV_VAR, "")) or "[]")


def _register_secret(secret: str) -> str:
    """Store `secret` in the environment, and return its placeholder."""
    if _PLACEHOLDER.search(secret) or secret == MASK:
        return secret
    secrets = _read_hidden_secrets()
    if secret not in secrets:
        secrets.append(secret)
        os.environ[SECRETS_ENV_VAR] = json.dumps(secrets).encode().hex()
    return f"{MASK}{secrets.index(secret)}{MASK}"


def _mask_value(key: str, value: Any, mask: MaskFunction) -> Any:
    """Mask the secrets in `value`. `key` is its full dotted path, since everything below a secret key is secret."""
    if value is None or isinstance(value, bool) or value == "???":
        return value
    if _SECRET_KEY.search(_TRANSFORMER_TOKEN_KEY.sub("", key)) and not key.endswith("_target_"):
        return _mask_text(str(value), mask)
    if not isinstance(value, str):
        return value
    return _mask_url(value, mask) if _URL.match(value) else _URL.sub(lambda match: _mask_url(match[0], mask), value)


def _mask_url(url: str, mask: MaskFunction) -> str:
    for pattern in (_CREDENTIALS, _QUERY):
        url = pattern.sub(lambda match: _mask_text(match[0], mask), url, count=1)
    return url


def _mask_text(text: str, mask: MaskFunction) -> str:
    """Mask all of `text` except its interpolations, which Hydra has yet to resolve."""
    return "".join(
        mask(segment) if segment and not _INTERPOLATION.fullmatch(segment) else segment
        for segment in _INTERPOLATION.split(text)
    )


def _map_values(node: Any, key: str, transform: Callable[[str, Any], Any]) -> Any:
    """Return a copy of `node` with each leaf replaced by `transform(dotted_key, leaf)`."""
    if isinstance(node, Mapping):
        return {name: _map_values(value, f"{key}.{name}", transform) for name, value in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_map_values(value, key, transform) for value in node)
    return transform(key, node)
