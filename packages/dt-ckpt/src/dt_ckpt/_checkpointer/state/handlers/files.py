"""Files that are open for reading. Their state is their position."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from typing import Any

from ..digests import digest
from ..nodes import Built, Handler, Match, Node, Write
from ..saved import ABSENT, FILE, Record
from .opaque import OPAQUE_VALUES
from .resources import RESOURCES


class FileHandler(Handler):
    """dt opens no file. If the run has opened another, the program has to."""

    kind = FILE

    def matches(self, value: object) -> bool:
        return issubclass(type(value), io.IOBase)

    def refined(self, value: Any) -> Handler:
        if value.closed or value.writable() or not value.readable():
            return RESOURCES
        try:
            value.tell()
        except OSError:  # a pipe, or text that a for loop reads ahead in
            return OPAQUE_VALUES
        return self

    def describe(self, value: Any) -> str:
        return f"file {digest(str(getattr(value, 'name', '')))}"

    def remember(self, node: Node, built: Built) -> None:
        built.content = node.value.tell()

    def has_changed(self, node: Node, baseline: Built) -> bool:
        return node.origin is None or node.value.tell() != baseline.content

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        record["kind"], record["class_name"] = FILE, self.describe(node.value)
        return node.value.tell()

    def fits(self, live: Any, match: Match) -> bool:
        return match.record.get("kind") == FILE and self.matches(live) and self.refined(live) is self

    def new(self, match: Match) -> object:
        if self.fits(match.present, match) and self.describe(match.present) == match.record.get("class_name"):
            return match.present
        problem = f"the run has opened a file as {match.name!r}. Open the same one before resume()"
        match.resume.request.refuse_unless_missing_is_allowed(match.path, problem, "if the loop opens it again")
        return ABSENT

    def check(self, match: Match) -> Iterator[Write]:
        yield Write(functools.partial(match.target.seek, int(match.stored)))

    def check_changes(self, match: Match, baseline: Built) -> Iterator[Write]:
        if not match.target.closed:
            yield Write(functools.partial(match.target.seek, baseline.content))
