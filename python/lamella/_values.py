"""Turns arguments into JSON, and JSON into results."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from fractions import Fraction
from functools import cache
from typing import Any, Protocol, SupportsFloat, TypeVar

from lamella.errors import InvalidError

T = TypeVar("T")


class Named(Protocol):
    @property
    def name(self) -> str: ...


Ref = str | Named
"""A name, or anything that has one: a Disk, a Snapshot, an Entry, a Sandbox."""
Size = int | str
"""Bytes, or text such as "10G" or "1.5 GB", in powers of 1024."""
Duration = float | timedelta
"""A number is seconds."""
HostPath = str | os.PathLike[str]
GuestPath = str | bytes | os.PathLike[str]
Labels = Mapping[str, str]

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGTPE])I?B?|B?)\s*", re.IGNORECASE)
_PATH_VARIABLES = {
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "DOCKER_CONFIG",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
}


def name_of(ref: Ref) -> str:
    return ref if isinstance(ref, str) else ref.name


def maybe(convert: Callable[[T], Any], value: T | None) -> Any:
    return None if value is None else convert(value)


def require_one(method: str, **arguments: object) -> None:
    if sum(value is not None for value in arguments.values()) != 1:
        raise InvalidError(f"{method} takes a {' or a '.join(arguments)}", "give one of them")


def texts(values: Iterable[str]) -> list[str]:
    if isinstance(values, str):
        raise TypeError(f"{values!r} is one value; give a list of them")
    return [str(value) for value in values]


def names_of(refs: Iterable[Ref]) -> list[str]:
    if isinstance(refs, str):
        raise TypeError(f"{refs!r} is one name; give a list of them")
    return [name_of(ref) for ref in refs]


def size_bytes(size: Size) -> int:
    if not isinstance(size, str):
        return size
    match = _SIZE.fullmatch(size)
    if not match or ("." in match[1] and not match[2]):
        raise InvalidError(f"{size!r} is not a size", "write one like 10G, 512MiB or 1.5 GB")
    power = "KMGTPE".index(match[2].upper()) + 1 if match[2] else 0
    return math.ceil(Fraction(match[1]) * (1 << 10 * power))


def seconds(time: Duration) -> float:
    if not isinstance(time, SupportsFloat | timedelta):
        raise InvalidError(f"{time!r} is not a length of time", "give seconds or a timedelta")
    return time.total_seconds() if isinstance(time, timedelta) else float(time)


def milliseconds(time: Duration) -> int:
    if not 0 <= seconds(time) < math.inf:
        raise InvalidError(f"{time} is not a length of time", "give seconds or a timedelta")
    return math.ceil(round(seconds(time) * 1000, 6))


def absolute(path: HostPath) -> str:
    """The daemon does not run in our directory."""
    return os.path.realpath(path)


def is_registry(source: HostPath) -> bool:
    return os.fspath(source).startswith("docker://")


def url_or_absolute(source: HostPath) -> str:
    return os.fspath(source) if is_registry(source) else absolute(source)


def store_location(location: HostPath) -> str:
    return os.fspath(location) if "://" in os.fspath(location) else absolute(location)


def names_contents(source: HostPath) -> bool:
    """Whether a path such as "dir/." stands for what a directory holds."""
    return os.path.basename(os.fspath(source).rstrip("/")) in ("", ".", "..")


def destination_path(path: HostPath) -> str:
    """Leaves the links in it to the daemon, which refuses those that may be a guest's."""
    spelled = os.fspath(path)
    if not os.path.isabs(spelled):
        spelled = os.path.join(os.getcwd(), spelled)
    # There these would name the daemon's own descriptors.
    return re.sub(
        r"^/(proc/self(?=/)|dev(?=/fd/))", f"/proc/{os.getpid()}", spelled.rstrip("/") or "/"
    )


def own_umask() -> int:
    """os.umask cannot read it without changing it under other threads."""
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))


def absolute_place(path: HostPath) -> str:
    """Leaves the last name alone, which may be a symbolic link or a mount point."""
    parent, name = os.path.split(os.fspath(path).rstrip("/"))
    if name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(parent), name)


def path_text(path: GuestPath) -> str | None:
    """None for a path that is not UTF-8, which JSON can hold only in hexadecimal."""
    try:
        return os.fsencode(path).decode()
    except UnicodeDecodeError:
        return None


def path_hex(path: GuestPath) -> str | None:
    return os.fsencode(path).hex() if path_text(path) is None else None


def fields_of(value: Any) -> dict[str, Any]:
    """Those of a dataclass that are set."""
    return {key: one for key, one in dataclasses.asdict(value).items() if one is not None}


def variables(env: Mapping[str, str]) -> list[str]:
    for name in env:
        if "=" in name:
            raise InvalidError(f"{name!r} is not a variable's name", "leave out the '='")
    return [f"{name}={value}" for name, value in env.items()]


def words(command: str | Iterable[str]) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)


def credentials(env: Mapping[str, str] | None) -> list[str]:
    """The environment in which the daemon reaches a registry or a store: by default, ours."""
    chosen = dict(os.environ if env is None else env)
    for name in _PATH_VARIABLES & chosen.keys():
        if chosen[name] and not chosen[name].startswith("~"):
            chosen[name] = os.path.abspath(chosen[name])
    return [one for one in variables(chosen) if one.encode(errors="ignore").decode() == one]


def octal(mode: int) -> str:
    return f"{mode:03o}"


def decode(kind: type[T], value: Any) -> T:
    """Ignores the fields that a later daemon has added."""
    return typing.cast(T, _decode(kind, value))


@cache
def _fields_of(kind: type) -> dict[str, tuple[str, Any]]:
    """By their names in JSON, which lack the underscore that follows a keyword."""
    hints = typing.get_type_hints(kind)
    return {name.rstrip("_"): (name, hint) for name, hint in hints.items()}


def _decode(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _decode(arguments[0], value)
    if origin is list:
        return [_decode(arguments[0], one) for one in value]
    if kind is datetime:
        return datetime.fromisoformat(value.replace("Z", "+00:00"))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if adapt := getattr(kind, "_adapt", None):
            value = adapt(value)
        known = _fields_of(kind).items()
        return kind(**{name: _decode(of, value[key]) for key, (name, of) in known if key in value})
    return value
