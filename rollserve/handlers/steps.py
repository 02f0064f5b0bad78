"""A prediction as a generator, so that the texts of several requests can share a step of the network.

The generator yields the work that it needs next, and is sent one result for each text. If the work fails, or the
request is given up, the error is raised where it yielded.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Work(NamedTuple):
    network: Callable[[Sequence[Any]], list[Any]]
    texts: list[Any]  # Each has its tokens as `ids`.


Steps = Generator[Work, list[Any], T]


def run(steps: Steps[T]) -> T:
    """Does all the work of one prediction, and of no other."""
    try:
        work = next(steps)
        while True:
            try:
                results = work.network(work.texts)
            except BaseException as error:
                work = steps.throw(error)
            else:
                work = steps.send(results)
    except StopIteration as stop:
        result: T = stop.value
        return result


def at_once(function: Callable[..., T]) -> Callable[..., Steps[T]]:
    """Makes a plain function into a prediction that yields no work."""

    def steps(*arguments: Any) -> Steps[T]:
        yield from ()
        return function(*arguments)

    return steps
