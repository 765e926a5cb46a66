"""Keeps the tokens and passwords in a config out of checkpoints and messages."""

from __future__ import annotations

import functools
import hashlib
import re
from typing import Any

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # in hf_token, apiKey and WANDB_API_KEY
_SECRET_WORDS = ("token", "key", "secret", "password")
_DIGEST = re.compile(r"<hidden [0-9a-f]{12}>")


def without_secrets(value: Any, *, is_secret: bool = False) -> Any:
    """A flattened config with a digest for the text under each key whose last word is a secret's."""
    if isinstance(value, dict):
        return {key: without_secrets(item, is_secret=is_secret or _names_a_secret(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, is_secret=is_secret) for item in value]
    return _digest(value) if is_secret and isinstance(value, str) and not _DIGEST.fullmatch(value) else value


def _names_a_secret(dotted_key: str) -> bool:
    words = (_WORD.findall(key) for key in dotted_key.split("."))
    return any(each[-1].lower() in _SECRET_WORDS for each in words if each)


@functools.lru_cache(64)
def _digest(text: str) -> str:
    """It is slow on purpose, so that a password is hard to guess from it."""
    digest = hashlib.pbkdf2_hmac("sha256", text.encode(errors="backslashreplace"), b"dt-ckpt config", 20_000)
    return f"<hidden {digest[:6].hex()}>"
