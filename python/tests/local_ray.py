"""A Ray on this machine that opens no connection beyond loopback."""

import os
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import ray


@contextmanager
def local_ray(**resources):
    # With clusters off, Ray takes loopback for its address, and looks for no route outwards. This
    # process has read the variable already, and those that Ray starts have yet to.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    no_cluster = patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    # Even with the dashboard and the statistics off, Ray starts the dashboard's process, which
    # asks the clouds' metadata servers where it is. No setting stops that.
    no_dashboard = patch("ray._private.node.Node.start_api_server")
    with no_cluster, no_dashboard, tempfile.TemporaryDirectory(prefix="ray") as folder:
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=2,
            object_store_memory=100 << 20,
            _temp_dir=folder,
            **resources,
        )
        try:
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            yield
        finally:
            ray.shutdown()
