"""Hosts made of network namespaces. They reach each other and nothing else."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness import losses

import tunery

NAMES = ("first", "second")
AS_HOST = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
PAUSE = """
import pathlib, time
def pause(step):
    if step.number == 3 and not pathlib.Path("paused").exists():
        pathlib.Path("paused").touch()
        while not pathlib.Path("go-on").exists():
            time.sleep(0.1)
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Host:
    """It has a name, an address and a cache of its own. As on Debian, it finds its name on the loopback."""

    def __init__(self, number, folder):
        self.number, self.name, self.folder = number, NAMES[number], folder
        self.namespace = f"tunery-{os.getpid()}-{self.name}"
        self.names, self.log = folder / f"{self.name}.hosts", folder / f"{self.name}.log"
        lines = ["127.0.0.1 localhost", f"127.0.1.1 {self.name}"]
        lines += [f"10.0.0.{n + 1} {name}" for n, name in enumerate(NAMES) if n != number]
        self.names.write_text("\n".join([*lines, ""]))
        self.started = []

    def start(self, *command, options=None, **environment):
        # Not `ip netns exec`, which hides the cgroups that slurmd looks for.
        inside = ["nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "-um", "sh", "-c", AS_HOST]
        own = {
            "TUNERY_CACHE": str(self.folder / f"{self.name}-cache"),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        with self.log.open("a") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | (options or {})
            words = [*inside, self.name, self.names, *map(str, command)]
            process = subprocess.Popen(words, cwd=self.folder, env=os.environ | own | environment, **options)
        self.started.append(process)
        return process

    def join(self, *command, **environment):
        """As one of two processes, with no launcher that would end it."""
        place = {"RANK": str(self.number), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
        return self.start(*command, **place, MASTER_ADDR="first", MASTER_PORT="29500", **environment)

    def link(self, state):
        ip("-n", self.namespace, "link", "set", "wire", state)

    @property
    def said(self):
        return self.log.read_text()

    def remove(self):
        """Only what was started here is in the namespace."""
        found = subprocess.run(["ip", "netns", "pids", self.namespace], capture_output=True, text=True)
        for pid in found.stdout.split():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(int(pid)).kill()
        for process in self.started:
            process.wait()
        ip("netns", "delete", self.namespace)


@pytest.fixture
def hosts(tmp_path, request):
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "nsenter", "unshare"))):
        pytest.skip("needs root on Linux, with iproute2 and util-linux")
    first, second = made = [Host(number, tmp_path) for number in (0, 1)]
    try:
        for host in made:
            ip("netns", "add", host.namespace)
            request.addfinalizer(host.remove)
        peer = ["peer", "name", "wire", "netns", second.namespace]
        ip("-n", first.namespace, "link", "add", "name", "wire", "type", "veth", *peer)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"needs network namespaces and veth: {error.stderr.decode().strip()}")
    for host in made:
        ip("-n", host.namespace, "address", "add", f"10.0.0.{host.number + 1}/24", "dev", "wire")
        ip("-n", host.namespace, "link", "set", "lo", "up")
        host.link("up")
    yield made
    for host in made:
        print(f"--- {host.name}", host.said if host.log.exists() else "", sep="\n")


@pytest.fixture
def words(job, tmp_path):
    """Flags for a run that saves every second step, and the first time waits after its third for `go-on`."""
    (tmp_path / "pause.py").write_text(PAUSE)
    settings = job | {"device": "cpu", "steps": 6, "save.every": 2, "callbacks": "pause.py:pause"}
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


@pytest.fixture
def unbroken(job, tmp_path):
    return pytest.approx(losses(tunery.train(**job | {"out": tmp_path / "alone"}, steps=6)), rel=1e-5)


@pytest.fixture
def until():
    def wait(condition, seconds=240):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.2)

    return wait
