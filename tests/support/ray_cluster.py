"""Starts a Ray cluster on the loopback address, with a head that has no CPU and some worker nodes."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def local_cluster(*workers, **environment):
    with tempfile.TemporaryDirectory() as home:
        # Without these, Ray asks the cloud providers' metadata addresses, finds its own through an outside one,
        # and tells its makers that usage statistics are off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        quiet["RAY_USAGE_STATS_REPORT_URL"] = ""
        quiet["RAY_worker_niceness"] = "0"  # By default Ray's workers yield to every other busy process.
        with mock.patch.dict(os.environ, {**quiet, "BENCH_CACHE_DIR": f"{home}/cache", **environment}):
            import ray
            from ray.cluster_utils import Cluster

            small = {"object_store_memory": 2**27}
            cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
            try:
                nodes = [cluster.add_node(**small, **worker) for worker in workers]
                ray.init(cluster.address, log_to_driver=False)
                yield cluster, nodes
            finally:
                ray.shutdown()
                cluster.shutdown()
