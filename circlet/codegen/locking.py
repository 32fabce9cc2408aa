"""Makes `fork` wait for compilation, so that a child never inherits a lock whose owner does not exist.

A compiling thread holds import locks and llvmlite's lock. Any thread that frees generated code also takes
llvmlite's, as do other users of llvmlite such as Numba.
"""

import os
import sys
import threading
from contextlib import ExitStack

COMPILER_LOCK = threading.RLock()  # held while the compiler imports modules or runs
_held_across_fork = ExitStack()


def _acquire_before_fork() -> None:
    COMPILER_LOCK.acquire()
    # Another library may be importing llvmlite now, in which case `lib` may not exist yet.
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        _held_across_fork.enter_context(library._lock)


def _release_after_fork() -> None:
    _held_across_fork.close()
    COMPILER_LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_before_fork, after_in_parent=_release_after_fork, after_in_child=_release_after_fork
    )
