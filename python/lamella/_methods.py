"""Decorators that make one definition a plain method of a Blocking class, and a coroutine method of
an Awaiting one. Type checkers see the right one of the two."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from lamella._link import Link, finish
from lamella._request import Request

P = ParamSpec("P")
T = TypeVar("T")


class Linked:
    _link: Link


class Blocking:
    pass


class Awaiting:
    pass


class Operation(Generic[P, T]):
    """For a coroutine that waits only through its object's link."""

    def __init__(self, work: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        @wraps(work)
        def blocking(owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return finish(work(owner, *args, **kwargs))

        self._work: Any = work
        self._blocking: Any = blocking

    @overload
    def __get__(self, obj: Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, obj: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, obj: None, owner: type) -> Callable[..., Any]: ...
    def __get__(self, obj: object, owner: type) -> Any:
        return (self._blocking if issubclass(owner, Blocking) else self._work).__get__(obj, owner)


class Route(Operation[P, T]):
    """For a function that describes one request."""

    def __init__(self, build: Callable[Concatenate[Any, P], Request[T]]) -> None:
        @wraps(build)
        async def work(owner: Linked, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return await owner._link.perform(build(owner, *args, **kwargs))

        super().__init__(work)


class Paged(Generic[P, T]):
    """For an asynchronous generator, which has nothing to clean up."""

    def __init__(self, items: Callable[Concatenate[Any, P], AsyncGenerator[T, None]]) -> None:
        @wraps(items)
        def blocking(owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
            source = items(owner, *args, **kwargs)
            try:
                while True:
                    yield finish(source.__anext__())
            except StopAsyncIteration:
                return
            finally:
                finish(source.aclose())

        self._items: Any = items
        self._blocking: Any = blocking

    @overload
    def __get__(self, obj: Blocking, owner: type) -> Callable[P, Iterator[T]]: ...
    @overload
    def __get__(self, obj: Awaiting, owner: type) -> Callable[P, AsyncIterator[T]]: ...
    @overload
    def __get__(self, obj: None, owner: type) -> Callable[..., Any]: ...
    def __get__(self, obj: object, owner: type) -> Any:
        return (self._blocking if issubclass(owner, Blocking) else self._items).__get__(obj, owner)
