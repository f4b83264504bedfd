"""The ranks that save or load together. If one of them fails, all raise the same error.

So whatever may raise must run as the `work` of one of these methods. Rank 0 alone then runs
`decide` on all the results, so that the traffic grows no faster than the number of ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from sameloss.common.errors import CheckpointError, UsageError
from sameloss.common.wording import abridged
from sameloss.suite.live.handover import Exchange

T = TypeVar("T")
U = TypeVar("U")
ERRORS = CheckpointError, UsageError, OSError  # these keep their kind


@dataclass(frozen=True)
class _Failure:
    """An exception in a form that every rank can unpickle."""

    kind: type[Exception]
    text: str
    errno: int | None = None

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        if isinstance(error, OSError) and error.errno:
            return cls(OSError, str(error).partition("] ")[2], error.errno)
        kind = next((each for each in ERRORS if isinstance(error, each)), None)
        return cls(kind, str(error)) if kind else cls(RuntimeError, repr(error))

    def error(self) -> Exception:
        return self.kind(self.errno, self.text) if self.errno else self.kind(self.text)


@dataclass(frozen=True)
class Ranks:
    """With no `exchange`, it is one process by itself."""

    exchange: Exchange | None = None
    rank: int = 0
    size: int = 1

    def each(self, work: Callable[[], object]) -> None:
        self.shared(work, lambda _: None)

    def shared(self, work: Callable[[], T], decide: Callable[[list[T]], U]) -> U:
        """Give every rank the same answer."""
        if not self.exchange:
            return decide([work()])
        answer, cause = self._decided(self.exchange, work, decide)
        found: U = _unless_failed(self.exchange.broadcast(answer), cause)
        return found

    def scattered(self, work: Callable[[], T], decide: Callable[[list[T]], Sequence[U]]) -> U:
        """Give each rank its own answer."""
        if not self.exchange:
            return decide([work()])[0]
        answers, cause = self._decided(self.exchange, work, decide)
        answers = [answers] * self.size if isinstance(answers, _Failure) else answers
        found: U = _unless_failed(self.exchange.scatter(answers or ()), cause)
        return found

    def _decided(
        self, exchange: Exchange, work: Callable[[], T], decide: Callable[[list[T]], object]
    ) -> tuple[Any, Exception | None]:
        own, cause = _attempt(work)
        results = exchange.gather(own)
        if self.rank:
            return None, cause
        if failure := next((each for each in results if isinstance(each, _Failure)), None):
            ranks = [n for n, r in enumerate(results) if isinstance(r, _Failure) and r == failure]
            where = "" if len(ranks) == self.size else f"on {named(ranks)}: "
            return replace(failure, text=where + failure.text), cause
        return _attempt(lambda: decide(results))


def named(ranks: Sequence[int]) -> str:
    return f"rank{'s' if ranks[1:] else ''} {abridged(ranks, 4)}"


def _attempt(work: Callable[[], object]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return _Failure.of(error), error


def _unless_failed(answer: Any, cause: Exception | None) -> Any:
    if isinstance(answer, _Failure):
        raise answer.error() from (None if isinstance(cause, UsageError) else cause)
    return answer
