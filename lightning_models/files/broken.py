"""Files and lines that cannot be used: all are named at once or, on request, left out."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lightning_models.core.reporting import warn
from lightning_models.errors import InputError

_MOST_NAMED = 100
_current: ContextVar["BrokenItems | None"] = ContextVar("broken items", default=None)


class BrokenItems:
    """Gathers what `report_broken` is told. An item counts once, however often it is read."""

    def __init__(self, skips: bool = False, hint: str = "") -> None:
        self.skips, self.hint = skips, hint
        self.found: dict[Hashable, str] = {}
        self._skipped: set[Hashable] = set()

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Within the block, readers pass over broken items. At its end those are refused, or listed."""
        token = _current.set(self)
        try:
            yield
        except InputError:  # It may only follow from what was passed over.
            self._settle()
            raise
        finally:
            _current.reset(token)
        self._settle()

    def _settle(self) -> None:
        new, self.found = {item: x for item, x in self.found.items() if item not in self._skipped}, {}
        if not (problems := list(new.values())):
            return
        if self.skips:
            self._skipped |= new.keys()
            warn("\n  ".join([f"Skipping {len(problems):,} broken item{'s' * (len(problems) > 1)}:", *problems]))
            return
        more = [f"And {len(problems) - _MOST_NAMED:,} more."] * (len(problems) > _MOST_NAMED)
        count = [f"{len(problems):,} items are broken:"] * (len(problems) > 1)
        raise InputError("\n  ".join([*count, *problems[:_MOST_NAMED], *more]) + self.hint) from None


@contextmanager
def gathering_broken() -> Iterator[BrokenItems]:
    """The caller's gathering if there is one, and else one that refuses at the end of this block."""
    if (items := _current.get()) is not None:
        yield items
    else:
        with (items := BrokenItems()).gathering():
            yield items


def report_broken(item: Hashable, problem: str) -> None:
    """Raises at once, unless broken items are being gathered. If it returns, the caller leaves the item out."""
    with gathering_broken() as items:
        items.found.setdefault(item, problem)


@contextmanager
def noting_broken() -> Iterator[dict[Hashable, str]]:
    """What is reported within the block, for a cache to remember. It still reaches the caller's gathering."""
    with gathering_broken() as outer:
        token = _current.set(inner := BrokenItems(outer.skips))
        try:
            yield inner.found
        finally:
            _current.reset(token)
            outer.found |= inner.found


def skips_broken() -> bool:
    return (items := _current.get()) is not None and items.skips
