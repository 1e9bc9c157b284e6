"""A real S3 server, MinIO, on loopback."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

ACCESS_KEY, SECRET_KEY = "fmzoo-test-access", "fmzoo-test-secret-key"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class S3Server:
    """It can be stopped, and started again on the same port with the same objects."""

    program = shutil.which("minio")

    def __init__(self, directory):
        self.directory, self.address = directory, f"127.0.0.1:{find_free_port()}"
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }

    def start(self):
        settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, "MINIO_BROWSER": "off"}
        settings |= {"MINIO_UPDATE": "off", "MINIO_PROMETHEUS_AUTH_TYPE": "public", "HOME": str(self.directory)}
        command = [self.program, "server", "--quiet", "--address", self.address, self.directory / "data"]
        self.process = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with suppress(OSError):
                return self.read_page("health/cluster")
            time.sleep(0.05)
        raise RuntimeError(f"MinIO exited with the status {self.process.returncode}")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def count_transferred_bytes(self, bucket):
        """Returns the server's own count of the bytes that went to and from the bucket with the URI `bucket`."""
        from prometheus_client.parser import text_string_to_metric_families  # Not every test environment has it.

        families = text_string_to_metric_families(self.read_page(f"metrics/v3/bucket/api/{bucket[len('s3://') :]}"))
        return sum(sample.value for family in families for sample in family.samples if "traffic" in sample.name)

    def read_page(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://{self.address}/minio/{path}", timeout=10).read().decode()
