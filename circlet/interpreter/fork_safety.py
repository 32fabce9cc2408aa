"""Keeps each model's state and locks consistent in a child process after `os.fork`."""

import os
import threading
import weakref
from contextlib import ExitStack

from circlet.interpreter.segment_compiler import SegmentCompiler

_compilers: weakref.WeakSet[SegmentCompiler] = weakref.WeakSet()
_forking_thread = threading.local()


def register_for_fork(compiler: SegmentCompiler) -> None:
    """Protect the lock of `compiler`, and its model's state, for as long as it is alive."""
    _compilers.add(compiler)


def _acquire_update_locks() -> None:
    """Wait for in-place updates in other threads, so that the child never sees a partial one."""
    _forking_thread.held_locks = held_locks = ExitStack()
    for compiler in list(_compilers):
        held_locks.enter_context(compiler.config.state.update_lock)


def _release_update_locks() -> None:
    _forking_thread.held_locks.close()


def _recover_in_child() -> None:
    _release_update_locks()
    for compiler in _compilers:
        compiler.lock = threading.RLock()  # its owner, if another thread, does not exist in the child
        compiler.config.state.recover_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_update_locks, after_in_parent=_release_update_locks, after_in_child=_recover_in_child
    )
