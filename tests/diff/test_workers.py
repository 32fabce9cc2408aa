"""Distributing samples to local workers and to a Dask cluster."""

import concurrent.futures
import importlib.metadata
import os
import sys
from functools import partial
from operator import itemgetter

import numpy as np
import pytest

from circlet import CircletError
from circlet.analysis import executor
from circlet.io.inputs.sample import Sample

CREATE_WORK = partial(itemgetter, 0)  # creates the function that returns a sample's first array
SAMPLES = [Sample(str(index), [np.int32(index)]) for index in range(60)]


def map_sample_indices(samples=SAMPLES, **options):
    return [
        int(sample_result.result)
        for sample_result in executor.map_samples(CREATE_WORK, samples, len(SAMPLES), **options)
    ]


@pytest.fixture
def pool_sizes(monkeypatch):
    """Replace process pools by thread pools, and list the sizes that were requested."""
    sizes = []

    def create_pool(size, context, initializer, arguments):
        sizes.append(size)
        monkeypatch.setattr(executor, "_worker_jobs", list(arguments))
        return concurrent.futures.ThreadPoolExecutor(2)

    monkeypatch.setattr("concurrent.futures.process.ProcessPoolExecutor", create_pool)
    monkeypatch.setattr(executor, "_CALIBRATION_SECONDS", 0)
    monkeypatch.setattr(executor, "_MIN_PROCESS_POOL_SECONDS", 0)
    return sizes


def test_default_worker_count_follows_cgroup_quota(pool_sizes, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)), raising=False)
    monkeypatch.setattr("loky.backend.context._cpu_count_cgroup", lambda count: 3)
    assert map_sample_indices(workers=None) == list(range(60))
    assert pool_sizes == [3]


def test_windows_gets_at_most_61_processes(pool_sizes, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert len(list(executor.map_samples(CREATE_WORK, SAMPLES * 3, 180, workers=128))) == 180
    assert pool_sizes == [61]


def start_cluster(**options):
    distributed = pytest.importorskip("distributed")
    return distributed.LocalCluster(
        threads_per_worker=1, host="127.0.0.1", protocol="tcp://", dashboard_address=None, **options
    )


def test_job_survives_loss_of_its_only_worker(monkeypatch):
    monkeypatch.setattr(executor, "_CHUNK_BYTES", 0)

    def read_samples():
        yield from SAMPLES[:30]
        cluster.sync(cluster.workers[0].close)
        cluster.scale(2)
        yield from SAMPLES[30:]

    with start_cluster(n_workers=1, processes=False) as cluster:
        assert map_sample_indices(read_samples(), scheduler=cluster.scheduler_address) == list(range(60))


@pytest.fixture
def client():
    with start_cluster(n_workers=2) as cluster, cluster.get_client() as client:
        yield client


def test_worker_with_other_version_or_without_circlet_gives_one_error(client):
    first, second = sorted(client.nthreads())
    expected = importlib.metadata.version("circlet")

    client.run(exec, "import importlib.metadata as m; m.version = lambda name: '0.0.1'", {}, workers=[second])
    with pytest.raises(CircletError, match=f"{second} has circlet 0.0.1; install circlet=={expected}"):
        map_sample_indices(scheduler=client.scheduler.address)

    client.run(exec, "import sys; sys.modules['circlet'] = None", {}, workers=[first])
    with pytest.raises(CircletError, match=f"{first} cannot import circlet; install circlet=={expected}"):
        map_sample_indices(scheduler=client.scheduler.address)
