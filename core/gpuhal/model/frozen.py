"""What records are built from."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar, cast

import attrs

V = TypeVar("V")


class FrozenDict(dict[str, V]):
    """A dict that cannot change and that, unlike a mapping proxy, pickles."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is read-only")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def freeze(mapping: Mapping[str, Any]) -> Mapping[str, Any]:
    return FrozenDict(mapping)


@functools.cache
def _values_of(kind: Any) -> Callable[[object], object]:
    return operator.attrgetter(*(each.name for each in attrs.fields(kind)))


class Record:
    """Equality, hash and repr for an attrs class that is declared with `eq=False, repr=False`.

    attrs would compile the three for each class at import, which every command would wait for.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        values = _values_of(cast(Any, type(self)))
        return values(self) == values(other)

    def __hash__(self) -> int:
        return hash(_values_of(cast(Any, type(self)))(self))

    def __repr__(self) -> str:
        fields = attrs.asdict(cast(Any, self), recurse=False)
        shown = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        return f"{type(self).__name__}({shown})"
