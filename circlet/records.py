"""A frozen dataclass that is quick to define, for the internal classes that every start-up imports.

`dataclass(frozen=True)` compiles six methods for each class, which took half of circlet's import time.
`record` compiles only `__init__`. The type checker, not the interpreter, rejects assignments to fields.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, dataclass_transform


def _format_record(self: Any) -> str:
    arguments = (f"{item.name}={getattr(self, item.name)!r}" for item in fields(self) if item.repr)
    return f"{type(self).__qualname__}({', '.join(arguments)})"


def _make_comparison_methods(names: list[str]) -> dict[str, object]:
    get_key = attrgetter(*names) if names else type

    def is_equal(self: Any, other: Any) -> Any:
        return get_key(self) == get_key(other) if self.__class__ is other.__class__ else NotImplemented

    return {"__eq__": is_equal, "__hash__": lambda self: hash(get_key(self))}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record[Class](*, eq: bool = True) -> Callable[[type[Class]], type[Class]]:
    """Like `dataclass(frozen=True, eq=eq)`. A method that the class defines itself is kept."""

    def decorate(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or else `dataclass` formats the signature
        cls = dataclass(eq=False, repr=False)(cls)
        methods = _make_comparison_methods([item.name for item in fields(cls) if item.compare]) if eq else {}
        for name, method in {"__repr__": _format_record, **methods}.items():
            if name not in cls.__dict__:
                setattr(cls, name, method)
        return cls

    return decorate
