"""Finds the cache entry of a lowered program, by its text and the contents of its constants."""

import hashlib
from collections.abc import Iterator

from circlet.codegen.options import CompileOptions
from circlet.codegen.runtime.plan_cache import PlanCacheEntry
from circlet.codegen.runtime.weight_store import ConstantDigests
from circlet.ir import HostCallback, Loop, ParallelLoop, Program, Value
from circlet.ir.printer import format_program

_MIN_VALUE_COUNT = 48  # a smaller program is planned faster than it is read


def _iterate_values(program: Program) -> Iterator[Value]:
    """Yield the values of `program` and of its loop bodies."""
    for value in program.values:
        yield value
        if isinstance(value.primitive, Loop | ParallelLoop):
            yield from _iterate_values(value.primitive.body)


class _ProgramReferences:
    """Refers to the constants and the host callbacks of a program by index."""

    def __init__(self, referents: list[object]) -> None:
        self._referents = referents
        self._indices = {id(referent): index for index, referent in enumerate(referents)}

    def find_reference(self, item: object) -> int | None:
        if isinstance(item, Value):
            raise TypeError("the body of a loop that runs on NumPy contains weights")
        return self._indices.get(id(item))

    def resolve_reference(self, reference: int) -> object:
        return self._referents[reference]


def find_program_entry(
    program: Program, options: CompileOptions, digests: ConstantDigests
) -> PlanCacheEntry | None:
    """Return the entry of `program`, or None if it is not cached."""
    values = list(_iterate_values(program))
    if not options.uses_plan_cache or len(values) < _MIN_VALUE_COUNT:
        return None
    constants = [value for value in values if value.data is not None]
    sources = [value.constant_source for value in constants]
    callbacks = [value.primitive for value in values if isinstance(value.primitive, HostCallback)]
    references = _ProgramReferences([*(value.data for value in constants), *sources, *callbacks])
    constants_digest = hashlib.sha256(b"".join(map(digests.get_digest, sources))).hexdigest()
    return PlanCacheEntry(f"{constants_digest} {format_program(program)}", references, options)
