"""The check of a stored format's version. Several dt packages hold an identical copy of this file."""

from __future__ import annotations

from collections.abc import Mapping


def check_version(owner: str, state: Mapping[str, object], *, version: int, package: str) -> None:
    """Refuse a state dict of another format."""
    if state.get("version") != version:
        raise ValueError(
            f"{owner}: this state has format version {state.get('version')!r}, and this {package} reads {version}. "
            f"Pass what {owner}.state_dict() returned, or upgrade {package}."
        )
