"""State that persists between calls: variable tensors, resources, and operators' private state."""

from collections.abc import Iterable, Mapping
from threading import RLock
from types import TracebackType
from typing import Any, Self

import numpy as np

from circlet.diagnostics import quote_name
from circlet.errors import InputError
from circlet.ir import Array, DType, Shape
from circlet.schema import Model, Tensor

_GENERATED_PREFIX = "@"  # marks the state names that do not come from the model


def make_initial_value(variable: Tensor) -> Array:
    """Return a cleared variable tensor. As in LiteRT, only int8 is cleared to its zero point."""
    fill_value = variable.zero_point if variable.type == "int8" else b"" if variable.type == "string" else 0
    return np.broadcast_to(np.array(fill_value, variable.dtype), variable.shape)


def _has_same_type(array: Array | None, other: Array) -> bool:
    return array is not None and (array.shape, array.dtype) == (other.shape, other.dtype)


class StateNames:
    """Assigns a unique name to each state array: the model's name for it, wherever that is unique.

    These are the keys of `Interpreter.get_state`, which users store, so the scheme must not change.
    """

    def __init__(self, model: Model) -> None:
        self._used_names: set[str] = set()
        self.resource_handles: dict[tuple[str, str], int] = {}  # by (container, shared name)
        self.resource_names: list[str] = []  # by handle
        self.has_resources = False
        for graph in model.subgraphs:
            for operator in graph.operators:
                self.has_resources |= operator.name in ("VAR_HANDLE", "HASHTABLE")
                if operator.name == "VAR_HANDLE":
                    key = (operator.options.container, operator.options.shared_name)
                    if key not in self.resource_handles:
                        self.resource_handles[key] = len(self.resource_names)
                        self.resource_names.append(self._make_unique_name("/".join(filter(None, key))))
        self.variable_names = [  # by subgraph index, then by tensor index
            {
                index: self._make_unique_name(tensor.name)
                for index, tensor in enumerate(graph.tensors)
                if tensor.is_variable
            }
            for graph in model.subgraphs
        ]

    def _make_unique_name(self, name: str) -> str:
        name = name.lstrip(_GENERATED_PREFIX) or "variable"
        while name in self._used_names:
            name = f"{name}#{len(self._used_names)}"
        self._used_names.add(name)
        return name

    @staticmethod
    def get_operator_state_name(subgraph_index: int, operator_index: int, key: str) -> str:
        return f"{_GENERATED_PREFIX}subgraph{subgraph_index}.operator{operator_index}.{key}"

    @staticmethod
    def get_table_names(handle: int) -> tuple[str, str]:
        """Return the names of a hash table's key array and value array."""
        return f"{_GENERATED_PREFIX}table{handle}.keys", f"{_GENERATED_PREFIX}table{handle}.values"


class State:
    """Named arrays, which executables update in place. Hold `lock` to use them."""

    def __init__(self, names: StateNames) -> None:
        self.names = names
        self.lock = RLock()
        # Held, inside `lock`, by updates that have no rollback snapshot. `fork` waits for it.
        self.update_lock = RLock()
        self.arrays: dict[str, Array] = {}
        self.initial_arrays: dict[str, Array] = {}  # what `Interpreter.reset` restores
        self.version = 0  # incremented when an array is replaced, but not when it is updated in place
        self.resource_types: frozenset[tuple[str, Shape, DType]] = frozenset()  # of the assigned variables
        self.rollback_snapshot: dict[str, Array] | None = None  # of the outermost open transaction
        self._table_cache: dict[int, tuple[Array, dict[Any, Any]]] = {}  # by handle: key array and table

    def declare_arrays(self, initial_arrays: Mapping[str, Array]) -> None:
        """Create each array that is missing. One that has another shape or dtype is reinitialized."""
        for name, initial in initial_arrays.items():
            if not _has_same_type(self.initial_arrays.get(name), initial):
                self.initial_arrays[name] = initial
            if not _has_same_type(self.arrays.get(name), initial):
                self.arrays[name] = np.array(initial, order="C")
                self.version += 1

    def replace_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Store copies of `arrays`, which may have new shapes."""
        self.arrays |= {name: np.array(array, order="C") for name, array in arrays.items()}
        self.version += 1
        assigned_names = self.arrays.keys() & self.names.resource_names
        self.resource_types = frozenset(
            (name, self.arrays[name].shape, self.arrays[name].dtype) for name in assigned_names
        )

    def take_snapshot(self) -> dict[str, Array]:
        """Return copies of the arrays. Those of hash tables are read-only, and so are shared."""
        return {name: array.copy() if array.flags.writeable else array for name, array in self.arrays.items()}

    def restore(self, snapshot: Mapping[str, Array]) -> None:
        """Replace the whole state by `snapshot`. An array that it omits gets its initial value."""
        with self.update_lock:
            self.arrays = {}
            self.replace_arrays({**self.initial_arrays, **snapshot})

    def check_saved_array(self, name: str, array: Array) -> None:
        """Raise an InputError unless the model could have stored `array` under `name`."""
        current = self.arrays.get(name)
        is_resource = name in self.names.resource_names
        if current is None:
            if not is_resource and not name.startswith(_GENERATED_PREFIX):
                raise InputError(f"the model has no state {quote_name(name)}")
        elif array.dtype != current.dtype or (array.shape != current.shape and not is_resource):
            raise InputError(
                f"state {quote_name(name)} must be {current.dtype}{list(current.shape)}, "
                f"but is {array.dtype}{list(array.shape)}"
            )

    def get_table(self, handle: int) -> dict[Any, Any] | None:
        """Return a hash table, or None if it has not been imported."""
        keys, values = map(self.arrays.get, self.names.get_table_names(handle))
        if keys is None or values is None:
            return None
        if handle not in self._table_cache or self._table_cache[handle][0] is not keys:
            keys.flags.writeable = values.flags.writeable = False
            # Insert in reverse, so that the first of several equal keys takes precedence.
            table = dict(zip(keys[::-1].tolist(), values[::-1].tolist(), strict=True))
            self._table_cache[handle] = keys, table
        return self._table_cache[handle][1]

    def recover_after_fork(self) -> None:
        """In the child, replace the locks and roll back the call of a thread that no longer exists."""
        if self.lock.acquire(blocking=False):
            self.lock.release()
            return
        self.lock, self.update_lock = RLock(), RLock()
        if self.rollback_snapshot is not None:
            self.restore(self.rollback_snapshot)
            self.rollback_snapshot = None


class StateBinding:
    """The state arrays that one program takes, in the program's order."""

    def __init__(
        self,
        state: State,
        names: tuple[str, ...],
        updated_names: tuple[str, ...],
        initial_arrays: dict[str, Array],
    ) -> None:
        self.names = names
        self.updated_names = updated_names  # those that the program writes
        self._state = state
        self.initial_arrays = initial_arrays
        self._version = -1
        self._arrays: tuple[Array, ...] = ()

    def get_arrays(self) -> tuple[Array, ...]:
        """Declare the arrays if necessary, and return the same tuple for as long as none is replaced."""
        state = self._state
        if self._version != state.version:
            state.declare_arrays(self.initial_arrays)
            self._arrays, self._version = tuple(state.arrays[name] for name in self.names), state.version
        return self._arrays


class Transaction:
    """A context manager that rolls the state back if its block raises an exception.

    It holds no lock until `lock_and_snapshot`, so stateless calls run in parallel.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._snapshot: dict[str, Array] | None = None

    def lock_and_snapshot(self, updated_names: Iterable[str] | None = None) -> State:
        """Lock the state until the transaction ends, and return it.

        Any array may then be replaced, and those in `updated_names`, by default all, may be updated in place.
        Only the latter are copied, once each. A read-only array, such as a hash table's, never is.
        """
        state = self._state
        if self._snapshot is None:
            with state.lock:
                snapshot = dict(state.arrays)
                state.lock.acquire()
                self._snapshot = snapshot
                if state.rollback_snapshot is None:
                    state.rollback_snapshot = snapshot
        for name in state.arrays if updated_names is None else updated_names:
            array = self._snapshot.get(name)
            if array is not None and array is state.arrays.get(name) and array.flags.writeable:
                self._snapshot[name] = array.copy()
        return state

    def commit(self) -> None:
        """Keep all changes so far. The state must be locked, and must not be updated afterwards."""
        assert self._snapshot is not None
        self._snapshot.update(self._state.arrays)

    def __enter__(self) -> Self:
        if self._state.names.has_resources:  # their shapes determine how a subgraph is lowered
            self.lock_and_snapshot(())
        return self

    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        state = self._state
        if self._snapshot is None:
            return
        try:
            if error is not None:
                state.restore(self._snapshot)
        finally:
            if state.rollback_snapshot is self._snapshot:
                state.rollback_snapshot = None
            state.lock.release()
