"""llama.cpp's server, where it is installed."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest


@contextmanager
def llama_server(file, *flags):
    """Yields `post(path, **body)` for a server of our own on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        with opener.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), timeout=60) as reply:
            return json.load(reply)

    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    with subprocess.Popen([*command, "-c", "256", "-t", "1", "-np", "1", "--no-warmup", *flags]) as server:
        try:
            deadline = time.monotonic() + 60
            while True:
                try:
                    post("tokenize", content="")
                    break
                except OSError:
                    assert server.poll() is None, "llama-server could not load the file"
                    assert time.monotonic() < deadline
                    time.sleep(0.05)
            yield post
        finally:
            server.kill()


needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
