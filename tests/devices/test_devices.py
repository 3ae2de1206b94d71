import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from cases import CASES
from harness import DEVICE, EXACT, stop_at

import tunery
from tunery.core.errors import SettingError
from tunery.devices import accelerators, host
from tunery.devices.accelerators import open_device
from tunery.devices.distributed.launch import on_every_process
from tunery.devices.distributed.rendezvous import Place, device_index, given_place
from tunery.devices.team import Team

IMPORT_ALL = """
import os, torch, tunery
tunery.train, tunery.evaluate, tunery.export
print(torch.cuda.is_initialized(), os.environ["CUDA_VISIBLE_DEVICES"])
"""


def test_importing_neither_starts_cuda_nor_changes_the_visible_devices():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "3,1"}
    done = subprocess.run([sys.executable, "-c", IMPORT_ALL], env=environment, capture_output=True, text=True)
    assert done.stdout == "False 3,1\n", done.stderr


@pytest.fixture
def two_gpus(monkeypatch):
    """The indices that were claimed."""
    claimed = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", claimed.append)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    return claimed


def test_a_process_claims_only_its_own_visible_gpu(two_gpus):
    device = open_device(team=Team(device_index=1))
    assert (device.torch, device.precision, two_gpus) == (torch.device("cuda:1"), "fp16", [1])
    with pytest.raises(SettingError, match="3 were asked for, and 2 cuda devices are visible"):
        on_every_process(print, "auto", 3)


def test_several_processes_are_refused_on_windows(monkeypatch):
    monkeypatch.setattr("tunery.devices.distributed.launch.sys", SimpleNamespace(platform="win32"))
    with pytest.raises(SettingError, match=r"on Windows.*WSL"):
        on_every_process(print, "cpu", 2)


def test_the_cpu_is_obeyed_beside_a_gpu(two_gpus):
    assert open_device("cpu").torch.type == "cpu" and not two_gpus


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps", "xla"])
def test_a_missing_device_is_an_error(kind, monkeypatch):
    monkeypatch.setattr(accelerators.DEVICE_TYPES[kind], "present", classmethod(lambda _: False))
    with pytest.raises(SettingError, match=f"there is no {kind} device here.*--device cpu"):
        open_device(kind)


@pytest.mark.parametrize(("recent", "said"), [(False, "Apple MPS in fp32"), (True, "Apple MPS in bf16")])
def test_mps_gets_a_precision_that_it_has_and_one_process(recent, said, monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: recent)
    assert str(open_device("mps")) == said
    with pytest.raises(SettingError, match="mps trains in one process"):
        on_every_process(print, "mps", 2)


def test_a_cpu_without_bf16_instructions_defaults_to_float32_and_warns_of_bf16(monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert open_device("cpu").dtype == torch.float32 and not capsys.readouterr().err
    assert open_device("cpu", "bf16").dtype == torch.bfloat16
    assert "has no bf16 instructions" in capsys.readouterr().err


def test_a_run_from_other_hardware_resumes_on_what_is_here(tiny, tmp_path, monkeypatch):
    settings = CASES["sft-llama"](tiny, tmp_path)
    run = tunery.train(**EXACT, **settings, steps=2, out=tmp_path / "run", callbacks=[stop_at(1)])
    text = (run.path / "recipe.yaml").read_text()
    for old, new in [
        (f"device: {DEVICE}", "device: xla"),
        ("devices: 1", "devices: 8"),
        ("shard: null", "shard: true"),
        ("memory: null", "memory: 1MB"),
    ]:
        assert old in text
        text = text.replace(old, new)
    (run.path / "recipe.yaml").write_text(text)
    monkeypatch.setattr(accelerators.Xla, "present", classmethod(lambda _: False))
    assert list(tunery.resume(run).checkpoints) == [1, 2]
    assert [run.recipe[key] for key in ("device", "devices", "shard", "memory")] == ["auto", 1, None, None]


def test_a_memory_ceiling_lapses_when_fewer_processes_go_on_whoever_launched_them(tiny, tmp_path):
    settings = CASES["sft-llama"](tiny, tmp_path)
    run = tunery.train(**EXACT, **settings, steps=1, memory="90GB", out=tmp_path / "run")
    assert tunery.resume(run).recipe["memory"] == 90e9
    record = run.path / "run.json"
    record.write_text(record.read_text().replace('"processes": 1', '"processes": 8'))
    assert tunery.resume(run).recipe["memory"] is None
    assert '"processes": 1' in record.read_text()


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job/task",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_an_enclosing_cgroups_limit_bounds_the_free_memory(tmp_path, membership, folder, names):
    group = f"sys/fs/cgroup/{folder}"
    files = {"proc/self/cgroup": membership, f"{group}/task/{names[0]}": "max"}
    files |= {f"{group}/{names[0]}": "5000", f"{group}/{names[1]}": "3000"}
    files[f"{group}/memory.stat"] = f"anon 2500\n{names[2]} 400\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.free_memory(tmp_path) == 2400


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/task", {"job/cpu.max": "250000 100000", "job/task/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_the_affinity_and_a_quota_bound_the_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.usable_cores(tmp_path) == cores


def test_processes_on_one_cpu_share_its_free_memory(monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 900)
    assert open_device("cpu", team=Team(neighbours=3)).free_memory() == 300


SLURM = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "2"}
STEP = "SLURM_STEP_NUM_TASKS"
MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "7"}


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        ({}, None),
        ({"RANK": "0", "WORLD_SIZE": "1"}, None),
        (SLURM, None),  # a batch script, which is one process
        (SLURM | MASTER, None),
        (SLURM | MASTER | {"SLURM_STEP_NUM_TASKS": "8"}, Place(5, 8, 1, ("127.0.0.1", 7), STEP)),
        (
            SLURM | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "gpu[03-05,09],big1"},
            Place(5, 8, 1, ("gpu03", 20032), STEP),
        ),
        (
            SLURM | MASTER | {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "0"},
            Place(3, 4, 0, ("127.0.0.1", 7)),
        ),
    ],
)
def test_a_launchers_variables_give_the_processs_place(environment, place):
    assert given_place(environment) == place


def test_only_srun_may_show_each_process_one_device_of_its_own():
    second, srun = Place(1, 2, 1), {"SLURM_STEP_NUM_TASKS": "2"}
    assert device_index(second, 1, srun) == 0
    assert device_index(second, 2, srun) == 1
    assert device_index(second, 1, {}) == device_index(second, 1, srun | {"TORCHELASTIC_RUN_ID": "a"}) == 1
