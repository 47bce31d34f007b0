"""Containers, launchers, schedulers and networks: nothing hangs, no work is lost, and messages are true."""

import errno
import fcntl
import os
import resource
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from processes import ROOT, Ranks, command, on_ranks
from samples import settings, train, weights, write_files
from servers import FileServer
from test_faults import is_last_rank, saved_steps, steps, train_with_fault

from benchmarks.gpu_check import check
from maekit import MaekitError
from maekit.common import console
from maekit.common.errors import Stopped
from maekit.data.batch import Batch
from maekit.data.loading.loader import TrainLoader
from maekit.data.loading.workers import build_in_workers
from maekit.data.shards.location import Location
from maekit.runtime import devices
from maekit.runtime.failures import explained_failures


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def filled(key):
    return Batch(torch.full((8, 3, 64, 64), key, dtype=torch.uint8), torch.zeros(8, 0), torch.arange(8))


def load_without_shared_memory():
    devices.Runtime(devices.DeviceConfig())
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))  # shared memory is a file
    said = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("maekit.data.loading.workers.say", said.append)
        return [batch.images.unique().item() for batch in build_in_workers(filled, range(6), 1, 2, False)], said


def test_batches_arrive_when_shared_memory_is_full():
    ((values, (said,)),) = on_ranks(1, load_without_shared_memory)
    assert values == list(range(6)) and "--shm-size" in said


def test_bytes_in_flight_are_bounded():
    keys = iter(range(99))
    batches = build_in_workers(filled, keys, 500_000_000, 16, False)
    next(batches)
    batches.close()
    assert next(keys) == 1 + 3


def train_through_outage(*args, **changes):
    build = TrainLoader.build

    def failing(loader, key):
        if key[0] == 4 and key[1].stop == 8 and is_last_rank():
            raise MaekitError("Could not fetch a shard.")
        return build(loader, key)

    TrainLoader.build = failing
    return train(*args, **changes)


@pytest.mark.parametrize("count", [1, 2])
def test_a_run_saves_before_a_failure_of_the_network_ends_it(colours, tmp_path, count):
    changes = {"backbone": "test_resnet", "device_batch_size": 2, "val_share": 0} if count == 1 else {}
    with Ranks(count, train_through_outage, "classify", colours, tmp_path / "cut", **changes) as ranks:
        assert ranks.outcomes()[-1] == "exit 1: Could not fetch a shard."
    assert saved_steps(tmp_path / "cut") == [4]
    for out in ("cut", "unbroken"):
        on_ranks(count, train, "classify", colours, tmp_path / out, **changes)
    cut, unbroken = weights(tmp_path / "cut"), weights(tmp_path / "unbroken")
    assert all(torch.equal(cut[name], unbroken[name]) for name in cut if "num_batches_tracked" not in name)


def test_a_run_saves_before_a_failure_in_validation_ends_it(colours, tmp_path, monkeypatch):
    def failing(*_):
        raise MaekitError("Could not fetch a shard.")

    monkeypatch.setattr("maekit.data.loading.loader.OrderedLoader.build", failing)
    with pytest.raises(MaekitError, match="Could not fetch"):
        train("classify", colours, tmp_path, validate_every=3)
    assert saved_steps(tmp_path) == [3]


def test_a_rate_limit_is_waited_out_for_five_minutes(tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setattr("maekit.data.shards.location.time.sleep", pauses.append)
    with FileServer(write_files(tmp_path, {"a.tar": b"whole"}), [429] * 10) as server:
        assert Location(f"{server.url}/a.tar").read() == b"whole"
    assert sum(pauses) > 300


def test_a_hang_up_saves(colours, tmp_path, monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        with pytest.raises(Stopped, match="SIGHUP at step 3"):
            train_with_fault(2, lambda *_: os.kill(os.getpid(), signal.SIGHUP), "mae", colours, tmp_path)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_steps(tmp_path) == [3]


def test_a_second_interrupt_ends_a_program_that_is_stuck_outside_python():
    script = (
        "import ctypes, signal; from maekit.common.lifetime import end_on_second_interrupt; "
        "signal.signal(signal.SIGINT, lambda *_: None); end_on_second_interrupt(); "
        "libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64); libc.pthread_mutex_lock(lock); "
        "print(flush=True); libc.pthread_mutex_lock(lock)"
    )
    with command("python", "-c", script) as stuck:
        try:
            stuck.stdout.readline()
            stuck.send_signal(signal.SIGINT)
            time.sleep(2)
            assert stuck.poll() is None
            stuck.send_signal(signal.SIGINT)
            assert stuck.wait(30) == 130
        finally:
            stuck.kill()


SLOW_DISK = """
import time
from maekit.common.lifetime import outliving_launcher
with outliving_launcher():
    from maekit import mae
    from maekit.training import checkpoints
    write = checkpoints.write_checkpoint
    checkpoints.write_checkpoint = lambda *args: time.sleep(8) or write(*args)
    mae.main()
"""


def endless_run(colours, folder):
    (folder / "run.yaml").write_text(yaml.safe_dump(settings("mae", str(colours), str(folder / "run"), steps=10**6)))
    return "--config", folder / "run.yaml"


def test_a_slow_checkpoint_outlives_accelerate_launch(colours, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_DISK)
    with command("accelerate", "launch", tmp_path / "slow.py", *endless_run(colours, tmp_path)) as launcher:
        try:
            wait_until(lambda: steps(tmp_path / "run"))
        finally:
            launcher.terminate()
        launcher.wait(60)
        wait_until(lambda: saved_steps(tmp_path / "run"), 60)
    assert saved_steps(tmp_path / "run") == steps(tmp_path / "run")[-1:]


SRUN = """#!{python}
import os, signal, subprocess, sys
assert "--cpus-per-task=3" in sys.argv
program = sys.argv[sys.argv.index("bash") :]
tasks = [subprocess.Popen(program, env=os.environ | dict(SLURM_PROCID=n, SLURM_LOCALID=n)) for n in "01"]
signal.signal(signal.SIGUSR1, lambda number, _: [task.send_signal(number) for task in tasks])
sys.exit(max(task.wait() for task in tasks))
"""
SCONTROL = """#!/bin/sh
if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" $(ls run/checkpoints) > asked; fi
"""


def test_the_slurm_script_saves_in_its_warning_time_and_then_requeues(colours, tmp_path):
    programs = {"srun": SRUN.format(python=sys.executable).encode(), "scontrol": SCONTROL.encode()}
    for program in write_files(tmp_path / "bin", programs).iterdir():
        program.chmod(0o755)
    job = {"JOB_ID": str(os.getpid()), "JOB_NODELIST": "a", "JOB_NUM_NODES": "1", "NTASKS": "2", "CPUS_PER_TASK": "3"}
    environment = os.environ | {f"SLURM_{name}": value for name, value in job.items()}
    environment["PATH"] = f"{tmp_path / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = ["bash", ROOT / "configs/accelerate/slurm.sbatch", ROOT / "pretrain/mae.py"]
    with psutil.Popen([*script, *endless_run(colours, tmp_path)], cwd=tmp_path, env=environment) as batch:
        try:
            wait_until(lambda: steps(tmp_path / "run"))
            batch.send_signal(signal.SIGUSR1)
            assert batch.wait(100) == 128 + signal.SIGUSR1
        finally:
            for process in batch.children(recursive=True) if batch.is_running() else []:
                process.kill()
    assert (tmp_path / "asked").read_text() == f"requeue {os.getpid()} step-{steps(tmp_path / 'run')[-1]:09}.pt\n"


def test_a_distributed_error_keeps_its_cause():
    text = "NCCL error in: NCCLUtils.cpp:77, invalid usage\nLast error:\nDuplicate GPU detected : rank 0 and rank 1"
    with pytest.raises(MaekitError, match="could not work together: .*Duplicate GPU detected"), explained_failures():
        raise torch.distributed.DistBackendError(text)


@pytest.mark.parametrize("name", ["FSDP", "DeepSpeed"])
def test_sharded_training_is_refused(colours, tmp_path, monkeypatch, name):
    monkeypatch.setenv(f"ACCELERATE_USE_{name.upper()}", "true")
    with pytest.raises(MaekitError, match=f"asks for {name}"):
        train("mae", colours, tmp_path)


def test_a_gpu_that_torch_cannot_use_is_refused_unless_it_is_hidden(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_DEVICE_FILES", write_files(tmp_path, {"nvidia0": b""}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert not devices.Runtime(devices.DeviceConfig()).on_gpu
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(MaekitError, match="GPU that torch cannot use"):
        devices.Runtime(devices.DeviceConfig())


def test_more_processes_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(MaekitError, match="4 GPU.s. for 8 processes"):
        devices.Runtime(devices.DeviceConfig())


def collective_timeout():
    devices.Runtime(devices.DeviceConfig())
    return torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def test_processes_wait_long_for_a_slow_first_one():
    assert on_ranks(2, collective_timeout) == [7200] * 2


def test_a_file_system_without_locks_trains_and_a_slow_step_says_so(colours, tmp_path, monkeypatch, capsys):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", no_locks)
    monkeypatch.setattr(console, "_QUIET_SECONDS", 0.01)
    assert train_with_fault(0, lambda *_: time.sleep(0.5), "mae", colours, tmp_path, steps=2).model.exists()
    said = capsys.readouterr().err
    assert "has no locks" in said and "Step 1 is loading" in said and "Step 2 is" not in said


def test_the_gpu_check_writes_every_part_whatever_becomes_of_it(tmp_path):
    parts = {
        "a": ["-c", "print(6 * 7)"],
        "b": ["-c", "1 / 0"],
        "c": ["-c", "print('so far'); import time; time.sleep(99)"],
    }
    assert not check(tmp_path / "check.md", parts, 6)
    text = (tmp_path / "check.md").read_text()
    assert all(part in text for part in ("a: finished", "42", "b: failed", "ZeroDivision", "c: out of time", "so far"))
