"""An `Executor` on a Dask cluster, whose tasks share one large argument."""

import importlib.metadata
import pickle
import pkgutil
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

from circlet.errors import CircletError
from circlet.optional_dependencies import import_optional

_CONNECT_TIMEOUT_SECONDS = 10


def _describe_mismatch(node: str, actual_version: str | None, expected_version: str) -> str:
    problem = "cannot import circlet" if actual_version is None else f"has circlet {actual_version}"
    return (
        f"{node} {problem}; install circlet=={expected_version}, this client's version, on the whole cluster"
    )


def _run_task(expected_version: str, shared: Any, task: bytes) -> Any:
    """Run one task on a worker, which may have joined after the cluster was checked."""
    if (version := importlib.metadata.version("circlet")) != expected_version:
        raise CircletError(_describe_mismatch("a Dask worker", version, expected_version))
    function, arguments, keywords = pickle.loads(task)
    return function(shared, *arguments, **keywords)


class _DaskExecutor(Executor):
    """`submit(function, *arguments)` calls `function(shared, *arguments)` on a worker."""

    def __init__(self, client: Any, shared: object, version: str) -> None:
        import dask

        self._client, self._version = client, version
        # Scattered data is lost with the workers that hold it, whereas a task's result can be recomputed.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            self._shared = client.submit(pickle.loads, pickle.dumps(shared), pure=False)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        task = pickle.dumps((function, arguments, keywords))  # opaque, so Dask does not search it for keys
        return self._client.submit(_run_task, self._version, self._shared, task, pure=False)


def _check_installations(client: Any, expected_version: str) -> None:
    """Raise a CircletError unless every worker and the scheduler can import this version of circlet.

    Only functions of the standard library are sent, because any other may fail to unpickle.
    """
    probes = (importlib.metadata.version, "circlet"), (pkgutil.resolve_name, f"{__name__}.__name__")

    def check_node(node: str, version: object, module: object) -> None:
        if isinstance(version, str) and version != expected_version:
            raise CircletError(_describe_mismatch(node, version, expected_version))
        if version != expected_version or module != __name__:
            raise CircletError(_describe_mismatch(node, None, expected_version))

    versions, modules = (client.run(*probe, on_error="return") for probe in probes)
    for address in sorted(versions.keys() & modules.keys()):
        replies = versions[address], modules[address]
        if not any(isinstance(reply, OSError) for reply in replies):  # OSError: the worker disconnected
            check_node(f"the Dask worker at {address}", *replies)
    try:
        replies = tuple(client.run_on_scheduler(*probe) for probe in probes)
    except ImportError:
        replies = None, None
    check_node("the Dask scheduler", *replies)


@contextmanager
def open_cluster(address: str, shared: object) -> Iterator[tuple[Executor, int]]:
    """Yield an executor on the scheduler at `address`, and the cluster's number of threads."""
    distributed = import_optional("distributed", "dask", "a Dask cluster")
    version = importlib.metadata.version("circlet")
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CircletError(f"cannot reach a Dask scheduler at {address!r}: {error}") from None
    with client:
        thread_count = sum(client.nthreads().values())
        if not thread_count:
            raise CircletError(f"the Dask cluster at {address!r} has no workers")
        _check_installations(client, version)
        try:
            yield _DaskExecutor(client, shared, version), thread_count
        except (distributed.KilledWorker, ImportError) as error:
            _check_installations(client, version)
            raise CircletError(f"a task failed on the Dask cluster at {address!r}: {error}") from None
        except distributed.client.FutureCancelledError as error:
            raise CircletError(f"the Dask cluster at {address!r} cancelled the job: {error}") from None
