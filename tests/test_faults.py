import os
import random
import resource
import signal
import time
from dataclasses import replace

import psutil
import pytest
import torch
import yaml
from PIL import Image
from processes import ROOT, Ranks, command, free_port, on_ranks
from samples import assert_same_weights, colour_folders, encoded, settings, train, weights, write_files

from maekit import MaekitError
from maekit.common.errors import Stopped
from maekit.data.loading.loader import TrainLoader
from maekit.objectives.classification import Classification
from maekit.training.optim.optimiser import Optimiser
from maekit.training.run_folder import RunFolder
from maekit.training.trainer import Trainer

KILLS = int(os.environ.get("MAEKIT_TEST_KILLS", "5"))
NOISY = {"drop_path": 0.2, "ema": 0.9, "augment": {"operations": 2, "mixup": 0.8, "erase": 0.25}}


@pytest.fixture(params=["mae", "simmim", "classify", "distill"])
def job(request, colours, trained):
    """Each training stage, with all its sources of chance switched on: (stage, data), and settings."""
    stage = request.param
    changes = NOISY if stage in ("classify", "distill") else {"drop_path": 0.2}
    if stage in ("mae", "classify"):
        changes = changes | {"early_sizes": [8, 12], "skip_dropped_paths": True}
    if stage == "mae":
        changes["decoder"] = {"kind": "cross", "hog": 0.5}
    if stage == "distill":
        changes = changes | {"teacher": str(trained("vit").path), "unlabeled": str(colours), "cache": {"views": 1}}
    return (stage, colours), changes | {"steps": 14}


def steps(out):
    return [record["step"] for record in RunFolder(out).metrics()]


def saved_steps(out):
    return sorted(int(file.stem[5:]) for file in (out / "checkpoints").glob("step-*.pt"))


def train_with_fault(at, fault, /, *args, **changes):
    """Call `fault(steps since `at`, patch)` before each step from `at` on."""
    train_step = Trainer.train_step

    def faulty(self, batches):
        with pytest.MonkeyPatch.context() as patch:
            if self.state.step >= at:
                fault(self.state.step - at, patch)
            return train_step(self, batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_step", faulty)
        return train(*args, **changes)


def is_last_rank():
    return int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def terminate(since, patch):
    """As a scheduler does: the loader's workers get the signal too."""
    if since == 0 and is_last_rank():
        loaders = psutil.Process().children() if "RANK" in os.environ else []
        for process in [*loaders, psutil.Process()]:
            process.send_signal(signal.SIGTERM)


def interrupt(since, patch):
    os.kill(os.getpid(), signal.SIGINT)
    os.kill(os.getpid(), signal.SIGTERM)


def die(since, patch):
    if is_last_rank():
        os.kill(os.getpid(), signal.SIGKILL)


def nan_always(since, patch):
    if is_last_rank():
        backward = Optimiser.backward
        patch.setattr(Optimiser, "backward", lambda self, loss: backward(self, loss * torch.nan))


def nan_once(since, patch):
    if since == 0:
        nan_always(since, patch)


def fill_disk(since, patch):
    """From here on, no file can grow past 20 kB."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))


def test_a_run_stopped_inside_epoch_two_ends_bit_for_bit_the_same(job, tmp_path, monkeypatch):
    args, changes = job
    with pytest.raises(Stopped, match="at step 9"):
        train_with_fault(8, interrupt, *args, tmp_path / "stopped", **changes)
    assert saved_steps(tmp_path / "stopped") == [9]
    built, build = [], TrainLoader.build
    monkeypatch.setattr(TrainLoader, "build", lambda self, key: built.append(key[0]) or build(self, key))
    train(*args, tmp_path / "stopped", **changes)
    assert built == list(range(9, 14))  # nothing is decoded only to be skipped
    assert steps(tmp_path / "stopped") == list(range(1, 15))
    assert_same_weights(tmp_path / "stopped", train(*args, tmp_path / "unbroken", **changes).path)


def test_sigterm_on_one_of_two_ranks_saves_and_the_run_resumes_on_three(job, tmp_path):
    args, changes = job
    changes |= {"drop_path": 0.0, "optim": {"name": "adamw", "lr": 1e-3}}  # each rank draws its own dropped paths
    outcomes = on_ranks(2, train_with_fault, 4, terminate, *args, tmp_path / "moved", workers=1, **changes)
    assert outcomes == ["exit 143: Stopped by SIGTERM at step 6. The same command resumes."] * 2
    moved, *_ = on_ranks(3, train, *args, tmp_path / "moved", **changes)
    for ours, theirs in zip(moved.metrics(), train(*args, tmp_path / "alone", **changes).metrics(), strict=True):
        assert (ours["step"], ours["lr"]) == (theirs["step"], theirs["lr"])
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3)


def test_when_one_rank_dies_the_other_exits_and_the_run_resumes(job, tmp_path):
    args, changes = job
    with Ranks(2, train_with_fault, 9, die, *args, tmp_path / "broken", save_every=4, **changes) as ranks:
        survivor, dead = ranks.outcomes(timeout=60)
    assert dead is None and survivor.startswith("exit 1: Another process of this run has stopped")
    for out in ("broken", "unbroken"):
        on_ranks(2, train, *args, tmp_path / out, **changes)
    assert steps(tmp_path / "broken") == list(range(1, 15))
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")


def test_random_kills_of_two_processes_lose_nothing(colours, tmp_path):
    changes, chance = NOISY | {"steps": 12 * KILLS + 20, "save_every": 1}, random.Random(0)
    out, while_saving = tmp_path / "killed", 0
    for _ in range(KILLS):
        with Ranks(2, train, "classify", colours, out, **changes) as ranks:
            moment = chance.choice(["starting", "training", "training", "saving", "saving"])
            if moment != "starting":
                reached = max(saved_steps(out), default=0)
                ranks.wait_until(lambda reached=reached: max(saved_steps(out), default=0) > reached)
            if moment == "saving":
                ranks.wait_until(lambda: any(out.glob("checkpoints/.*")))
            else:
                time.sleep(chance.uniform(0, 0.4 if moment == "starting" else 0.08))
        while_saving += any(out.glob("checkpoints/.*"))
        assert not (out / "model").exists()
    print(f"{KILLS} kills, of which {while_saving} left a checkpoint half written")
    for folder in (out, tmp_path / "unbroken"):
        on_ranks(2, train, "classify", colours, folder, **changes)
    assert steps(out) == list(range(1, changes["steps"] + 1))
    assert not any(out.glob("checkpoints/.*"))
    assert_same_weights(out, tmp_path / "unbroken")


def test_a_full_disk_leaves_the_last_checkpoint_whole(job, tmp_path):
    args, changes = job
    (outcome,) = on_ranks(1, train_with_fault, 7, fill_disk, *args, tmp_path / "full", save_every=4, **changes)
    assert "is the disk full?" in outcome
    assert [file.name for file in (tmp_path / "full" / "checkpoints").iterdir()] == ["step-000000004.pt"]
    train(*args, tmp_path / "full", **changes)
    assert steps(tmp_path / "full") == list(range(1, 15))
    assert_same_weights(tmp_path / "full", train(*args, tmp_path / "unbroken", **changes).path)


@pytest.mark.parametrize("damage", [lambda data: data[:-99], lambda data: data[:90_000] + bytes(4000) + data[94_000:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(colours, tmp_path, trained, capsys, damage):
    with pytest.raises(Stopped):
        train_with_fault(4, terminate, "mae", colours, tmp_path, save_every=1)
    assert saved_steps(tmp_path) == [3, 4, 5]
    newest = tmp_path / "checkpoints" / "step-000000005.pt"
    newest.write_bytes(damage(newest.read_bytes()))
    train("mae", colours, tmp_path)
    assert "is damaged. Falling back to step-000000004.pt" in capsys.readouterr().err
    assert_same_weights(tmp_path, trained("mae").path)


def test_checkpoints_are_also_made_by_elapsed_time(colours, tmp_path):
    on_ranks(2, train, "mae", colours, tmp_path, save_minutes=1e-9, keep_checkpoints=4)
    assert saved_steps(tmp_path) == [3, 4, 5, 6]


def test_a_nan_on_one_rank_makes_all_skip_the_step(job, tmp_path):
    args, changes = job
    run, _ = on_ranks(2, train_with_fault, 11, nan_once, *args, tmp_path, save_every=1, **changes)
    assert {record["step"]: record["skipped"] for record in run.metrics() if "skipped" in record} == {12: 1}
    assert run.metrics()[-1]["loss"] is not None
    assert {
        int(state["step"]) for state in torch.load(max(run.checkpoints.iterdir()))["optimisers"][0]["state"].values()
    } == {13}


def test_nan_again_and_again_stops_with_the_last_good_checkpoint(job, tmp_path):
    args, changes = job
    outcomes = on_ranks(2, train_with_fault, 4, nan_always, *args, tmp_path, save_every=2, **changes | {"steps": 40})
    assert all(outcome.startswith("exit 1: The gradient has not been finite for 20 steps") for outcome in outcomes)
    assert saved_steps(tmp_path) == [2, 4]
    assert not (tmp_path / "model").exists()


def test_all_black_batches_give_a_finite_loss(job, tmp_path):
    (stage, _), changes = job
    black = {
        f"{name}/{n}.png": encoded(Image.new("RGB", (16, 16)), "PNG")
        for name in ("blue", "green", "red")
        for n in range(3)
    }
    run = train(stage, write_files(tmp_path / "black", black), tmp_path / "run", **changes | {"steps": 2})
    assert all(record["loss"] is not None and "skipped" not in record for record in run.metrics())


def test_a_different_run_never_overwrites(job, tmp_path, capsys):
    (stage, data), changes = job
    changes |= {"steps": 2}
    out = train(stage, data, tmp_path / "run", **changes).path
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    with pytest.raises(MaekitError, match="optim.lr was .*, now 0.5"):
        train(stage, data, out, **changes, optim={"lr": 0.5})
    with pytest.raises(MaekitError, match="the data was"):
        train(stage, colour_folders(tmp_path / "other", 15), out, **changes)
    with pytest.raises(MaekitError, match="steps was 2, now 9.*To train it further.*--init"):
        train(stage, data, out, **changes | {"steps": 9})
    train(stage, colour_folders(tmp_path / "copy"), out, **changes, workers=1)
    assert "already finished" in capsys.readouterr().err
    assert before == {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}


def test_two_runs_cannot_share_a_folder(job, tmp_path):
    args, changes = job
    with Ranks(1, train, *args, tmp_path, **changes | {"steps": 10**6}) as ranks:
        ranks.wait_until(lambda: steps(tmp_path))
        with pytest.raises(MaekitError, match="Another run is writing"):
            train(*args, tmp_path, **changes | {"steps": 10**6})


def test_a_folder_of_other_things_is_left_alone(colours, tmp_path):
    write_files(tmp_path, {"model/mine.txt": b"mine"})
    with pytest.raises(MaekitError, match="already holds model"):
        train("mae", colours, tmp_path)
    assert [file.name for file in tmp_path.rglob("*")] == ["model", "mine.txt"]


def test_two_launchers_train_one_model_that_resumes_on_one_process(colours, tmp_path):
    out, changes = tmp_path / "run", {"steps": 300, "optim": {"name": "adamw", "lr": 1e-4}}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings("mae", str(colours), str(out), **changes)))
    flags = ["--config_file", ROOT / "configs/accelerate/many_machines.yaml", "--num_machines", 2, "--num_processes", 2]
    flags += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    script = [ROOT / "pretrain/mae.py", "--config", tmp_path / "run.yaml"]
    launchers = [command("accelerate", "launch", *flags, "--machine_rank", rank, *script) for rank in (0, 1)]
    try:
        deadline = time.monotonic() + 200
        while len(steps(out)) < 5:
            assert launchers[0].poll() is None and time.monotonic() < deadline, launchers[0].stdout.read()
            time.sleep(0.01)
        launchers[1].kill()  # its rank notices, and asks both to save and stop
        said = launchers[0].communicate(timeout=100)[0]
    finally:
        for launcher in launchers:
            launcher.kill()
    assert "devices    2 x CPU" in said and "Stopped by SIGTERM" in said
    assert 5 <= saved_steps(out)[-1] < 300
    resumed, alone = (train("mae", colours, folder, **changes).metrics() for folder in (out, tmp_path / "alone"))
    assert [record["loss"] for record in resumed] == pytest.approx([record["loss"] for record in alone], rel=1e-3)


def test_processes_that_would_not_know_of_each_other_are_an_error(colours, tmp_path, monkeypatch):
    launch = command("accelerate", "launch", "--cpu", "--num_processes", 2, ROOT / "pretrain/mae.py", cwd=tmp_path)
    assert "2 processes were asked for, but this one does not know of the others" in launch.communicate(timeout=200)[0]
    assert launch.returncode != 0
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(MaekitError, match="4 processes were asked for"):
        train("mae", colours, tmp_path)


def overflow_once(since, patch):
    if since == 0:
        forward = Classification.forward
        patch.setattr(
            Classification, "forward", lambda self, batch: forward(self, replace(batch, images=batch.images / 0))
        )


def test_a_skipped_step_leaves_batch_norms_as_they_were(colours, tmp_path):
    run = train_with_fault(2, overflow_once, "classify", colours, tmp_path, backbone="test_resnet", val_share=0)
    assert run.metrics()[2]["skipped"] == 1
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_script_that_fails_with_workers_running_still_exits(colours, tmp_path):
    val = colour_folders(tmp_path / "val", 50)
    script = (
        "import maekit, maekit.inference.predictor as i; i.Predictor.logits = None; "
        f"maekit.classify(config='digits', data='{colours}', val='{val}', steps=9, workers=1)"
    )
    failing = command("python", "-c", script, cwd=tmp_path)
    try:
        assert "TypeError" in failing.communicate(timeout=100)[0]
    finally:
        failing.kill()
