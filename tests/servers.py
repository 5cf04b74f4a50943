"""Real MongoDB and Ray servers on this machine's loopback, for tests and benchmarks."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from helpers import find_free_port, wait_until

# Ray reads these when it is imported. Every process of a test cluster shares one temporary token.
os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_process_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for tree_process in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                tree_process.kill()
    process.wait()


class MongoServer:
    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        self.address = f"mongodb://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        assert shutil.which("mongod"), "mongod is missing: scripts/test installs it"
        options = ["--dbpath", self.directory, "--port", str(self.port), "--bind_ip", "127.0.0.1", "--nounixsocket"]
        self.process = subprocess.Popen(
            ["mongod", *options, "--wiredTigerCacheSizeGB", "0.5"], stdout=subprocess.DEVNULL
        )
        wait_until(lambda: is_listening(self.port))

    def stop(self):
        self.process.terminate()
        self.process.wait()


class RayCluster:
    """`ray start` nodes. Each has its own home and working directory, so none can read the driver's files."""

    def __init__(self, host="127.0.0.2"):  # Ray would replace 127.0.0.1 with the machine's external address
        self._directory = Path(tempfile.mkdtemp(prefix="ray"))  # a short path, for Ray's sockets
        self.nodes, port = [], find_free_port()
        self.address = f"{host}:{port}"
        options = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={self._directory / 't'}"]
        self._start_node(options, host, [])

    def add_node(self, host="127.0.0.3", prefix=()):
        return self._start_node([f"--address={self.address}"], host, prefix)

    def stop(self):
        for node in self.nodes:
            kill_process_tree(node)
        shutil.rmtree(self._directory, ignore_errors=True)

    def _start_node(self, options, host, prefix):
        home = self._directory / str(len(self.nodes))
        home.mkdir()
        # Without this file, Ray asks cloud metadata services where it runs, even with usage stats off.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        options += [f"--node-ip-address={host}", "--num-cpus=1", "--object-store-memory=400000000"]
        options += ["--min-worker-port=0", "--max-worker-port=0", "--disable-usage-stats", "--block"]
        environment = os.environ | {"HOME": str(home), "RETRODREAM_HOME": str(home), "PYTHONUNBUFFERED": "1"}
        environment["RAY_worker_niceness"] = "0"  # otherwise parallel tests would starve the actors
        with (home / "log").open("w") as log:
            ray = Path(sys.executable).with_name("ray")
            node = subprocess.Popen(
                [*prefix, ray, "start", *options], env=environment, cwd=home, stdout=log, stderr=log
            )
        self.nodes.append(node)
        wait_until(lambda: "--block" in (home / "log").read_text() or node.poll() is not None)
        assert node.poll() is None, (home / "log").read_text()
        return node
