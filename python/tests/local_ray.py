"""A Ray on this machine that opens no connection beyond loopback."""

import os
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import ray
from ray.cluster_utils import Cluster

SMALL = {"include_dashboard": False, "num_cpus": 2, "object_store_memory": 100 << 20}


@contextmanager
def on_loopback():
    # With clusters off, Ray takes loopback for its address, and looks for no route outwards. This
    # process has read the variable already, and those that Ray starts have yet to.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    no_cluster = patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    # Even with the dashboard and the statistics off, Ray starts the dashboard's process, which
    # asks the clouds' metadata servers where it is. No setting stops that.
    no_dashboard = patch("ray._private.node.Node.start_api_server")
    with no_cluster, no_dashboard, tempfile.TemporaryDirectory(prefix="ray") as folder:
        yield folder


@contextmanager
def connected(**settings):
    ray.init(**settings)
    try:
        assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
        yield
    finally:
        ray.shutdown()


@contextmanager
def local_ray(**resources):
    with (
        on_loopback() as folder,
        connected(address="local", _temp_dir=folder, **SMALL, **resources),
    ):
        yield


@contextmanager
def local_cluster(gpu_nodes):
    """A head with no GPU, and nodes with one each, by their ids."""
    # A cluster notes its address in Ray's own folder, which must not be the user's.
    with on_loopback() as folder, patch.dict(os.environ, RAY_TMPDIR=folder):
        cluster, own = Cluster(), {**SMALL, "node_ip_address": "127.0.0.1"}
        try:
            checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
            cluster.add_node(_system_config=checks, **own)
            nodes = [cluster.add_node(num_gpus=1, **own) for _ in range(gpu_nodes)]
            with connected(address=cluster.address, _node_ip_address="127.0.0.1"):
                yield cluster, {node.node_id: node for node in nodes}
        finally:
            cluster.shutdown()
