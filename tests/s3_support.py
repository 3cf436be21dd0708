"""A real S3 server on loopback: SeaweedFS, whose program `weed` must be on the PATH."""

import contextlib
import json
import socket
import subprocess
import time

from support import free_port

_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Server:
    def __init__(self, folder):
        self._folder = folder
        ports = {name: free_port() for name in _PORTS}
        identity = {"name": "tests", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": folder / "s3.json"}
        options |= {"s3.port.iceberg": 0, "master.volumeSizeLimitMB": 256, "volume.max": 40, "volume.minFreeSpace": 0}
        options |= {"master.electionTimeout": "500ms", "master.heartbeatInterval": "100ms"}
        self._command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # so that it is zcore that tries again
            "NO_PROXY": "127.0.0.1,localhost",
        }
        self._port = ports["s3.port"]

    def start(self):
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)
        for _ in range(1200):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                return
            if self._process.poll() is not None:
                break
            time.sleep(0.05)
        raise RuntimeError((self._folder / "log").read_text())

    def kill(self):
        self._process.kill()
        self._process.wait()
