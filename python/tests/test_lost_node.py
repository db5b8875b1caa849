import sys
import time
from pathlib import Path

import pytest
import ray
from local_ray import local_cluster

import kernelyard as ky
from kernelyard.ray import Pool, _group
from kernelyard.ray._worker import Worker


class OnSoftware(Worker):
    """The software GPU stands for the card that Ray has reserved."""

    def _reserved_gpu(self):
        return "gpu0"


def node_of(rt, batch):
    """Batch 3 stays on its first node for as long as that lives."""
    index, folder = batch
    node = ray.get_runtime_context().get_node_id()
    if index == 3 and not (mark := Path(folder, "stuck")).exists():
        mark.write_text(node)
        time.sleep(600)
    return index, node, bytes(200_000)  # So large that Ray keeps it on its node.


def test_the_batches_of_a_lost_node_go_to_the_workers_that_are_left(tmp_path, monkeypatch):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    monkeypatch.setattr(_group, "Worker", OnSoftware)
    with local_cluster(gpu_nodes=2) as (cluster, nodes), Pool(threads=1) as pool:

        def batches():
            for index in range(12):
                while index == 6 and not (tmp_path / "stuck").exists():
                    time.sleep(0.01)
                if index == 6:
                    cluster.remove_node(nodes.pop((tmp_path / "stuck").read_text()), False)
                yield index, tmp_path

        indices, served_by, _ = zip(*pool.map(node_of, batches()), strict=True)
        assert indices == tuple(range(12))
        assert {served_by[3], *served_by[6:]} == nodes.keys()
        assert list(pool.map(lambda rt, i: i, range(3))) == [0, 1, 2]
        pool.profile()

        cluster.remove_node(nodes.popitem()[1], False)
        with pytest.raises(ky.DeviceError, match="no worker left"):
            list(pool.map(lambda rt, i: i, range(3)))
