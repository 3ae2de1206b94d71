"""A real Slurm with one node, on the loopback of a host of the tests' own."""

import os
import pty
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from harness import losses

import tunery

SCRIPT = Path(__file__).parents[2] / "examples" / "slurm.sbatch"
PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "sinfo")
CONFIG = """
ClusterName=tests
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge,cred_expire=10
StateSaveLocation={0}
SlurmdSpoolDir={0}
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, host, config):
        self.host, self.config = host, config

    def start(self, *command, **options):
        return self.host.start(*command, options=options, SLURM_CONF=str(self.config))

    def __call__(self, *command):
        return self.start(*command, stdout=subprocess.PIPE, text=True).communicate(timeout=60)[0].strip()


@pytest.fixture
def slurm(hosts, until):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=path)]:
        pytest.skip(f"needs {missing[0]}: apt install slurmctld slurmd slurm-client munge")
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        (folder := Path(name)).chmod(0o755)  # munged wants its socket where all can reach it
        (folder / "slurm.conf").write_text(CONFIG.format(folder))
        slurm = Slurm(hosts[0], folder / "slurm.conf")
        slurm("mungekey", f"--keyfile={folder}/key")
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        daemons = [slurm.start("munged", "--foreground", f"--socket={folder}/munge", *files)]
        until((folder / "munge").exists, 30)
        daemons += [slurm.start("slurmctld", "-D"), slurm.start("slurmd", "-D", "-N", "localhost")]
        until(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle", 60)
        yield slurm
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def test_the_example_script_outlives_a_time_limit_and_a_pre_emption(slurm, words, unbroken, until, tmp_path):
    paused, log, began = tmp_path / "paused", tmp_path / "job.log", time.monotonic()
    log.touch()
    shape = ["--nodes=1", "--ntasks-per-node=2", f"--output={log}"]
    job = slurm("sbatch", "--parsable", *shape, SCRIPT, *words)
    until(paused.exists)

    # Within the two minutes by which the script asks to be warned.
    slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={int(time.monotonic() - began) // 60 + 2}")
    until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job))
    assert "Stopped after step 3" in log.read_text(), log.read_text()
    (tmp_path / "pause.py").write_text((tmp_path / "pause.py").read_text().replace("== 3", "== 5"))
    paused.unlink()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    until(paused.exists)

    slurm("scontrol", "requeue", job)  # as pre-emption does: SIGTERM, and the same script again
    until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job))
    said = log.read_text()
    assert "Restarts=2" in slurm("scontrol", "show", "job", job), said
    assert all(f"checkpoints/step-{step}" in said for step in (3, 5)) and said.count("2 × ") == 3, said
    assert "Traceback" not in said
    assert losses(tunery.Run(tmp_path / "run")) == unbroken


def test_a_command_typed_into_an_interactive_step_does_not_wait_for_its_other_tasks(
    slurm, words, unbroken, tmp_path
):
    (tmp_path / "go-on").touch()
    keyboard, terminal = pty.openpty()
    shell = slurm.start("srun", "-n4", "--pty", "bash", "--norc", stdin=terminal, stdout=terminal)
    command = shlex.join(["tunery", "train", *words])
    again = f"srun --overlap -n2 {command} --out together > together.log 2>&1"
    (tmp_path / "typed").write_text(f"{command} > alone.log 2>&1\n{again}\nexit\n")
    os.write(keyboard, b"source typed\n")
    assert shell.wait(300) == 0
    for descriptor in (keyboard, terminal):
        os.close(descriptor)
    assert "runs as one process" in (tmp_path / "alone.log").read_text()
    assert "2 × " in (tmp_path / "together.log").read_text()
    assert losses(tunery.Run(tmp_path / "run")) == unbroken == losses(tunery.Run(tmp_path / "together"))
