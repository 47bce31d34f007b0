import math
from contextlib import nullcontext

import psutil
import pytest
import torch
import yaml
from processes import on_ranks
from samples import (
    COLOURS,
    assert_same_weights,
    colour_folders,
    encoded,
    jpeg,
    noisy,
    read_csv,
    train,
    weights,
    write_files,
    write_tar,
)
from torch.overrides import TorchFunctionMode

import maekit
from maekit import MaekitError
from maekit.data.loading.loader import TrainLoader
from maekit.finetune.supervised import SupervisedMethod
from maekit.models.load import load_model
from maekit.training import microbatches
from maekit.training.method import Method, Validation
from maekit.training.trainer import Trainer

HEAVY = {"operations": 2, "mixup": 0.8, "cutmix": 1.0, "erase": 0.25, "repeats": 2}


def column(run, name):
    return [record[name] for record in run.metrics() if name in record]


def train_and_watch(*args, **changes):
    """The run, and the paths that this process loaded for each step."""
    seen, prepare = [], Method.prepare
    Method.prepare = lambda self, batch, state: seen.append(batch.paths) or prepare(self, batch, state)
    return train(*args, **changes), seen


def test_two_processes_with_workers_see_each_image_once_in_the_batches_of_one(colours, tmp_path):
    ((_, alone),) = on_ranks(1, train_and_watch, "mae", colours, tmp_path / "one", steps=12)
    (_, first), (_, second) = on_ranks(2, train_and_watch, "mae", colours, tmp_path / "two", steps=12, workers=3)
    assert [a + b for a, b in zip(first, second, strict=True)] == alone
    assert (
        len({path for batch in alone[:6] for path in batch})
        == len({path for batch in alone[6:] for path in batch})
        == 48
    )


@pytest.mark.parametrize("sizes", [[44], [3, 10, 31]])
def test_few_or_uneven_shards_do_not_hang_two_ranks_of_two_workers(tmp_path, sizes):
    for shard, size in enumerate(sizes):
        write_tar(tmp_path / "tars" / f"{shard}.tar", {f"{shard}-{n}.jpg": jpeg(n) for n in range(size)})
    outcomes = on_ranks(2, train_and_watch, "mae", tmp_path / "tars", tmp_path / "run", steps=None, epochs=2, workers=2)
    assert [len(seen) for _, seen in outcomes] == [11, 11]


@pytest.mark.parametrize(
    ("stage", "changes"), [("mae", {}), ("simmim", {}), ("classify", {"augment": HEAVY, "batch_size": 11})]
)
def test_ranks_and_accumulation_give_the_same_run(colours, tmp_path, stage, changes):
    changes = changes | {"optim": {"name": "adamw", "lr": 1e-3}}
    alone = train(stage, colours, tmp_path / "alone", **changes)
    accumulated = train(stage, colours, tmp_path / "accumulated", device_batch_size=3, **changes)
    shared, *_ = on_ranks(2, train, stage, colours, tmp_path / "shared", device_batch_size=2, **changes)
    for other in (accumulated, shared):
        assert column(other, "lr") == column(alone, "lr")
        for name in ("loss", "grad_norm"):
            assert column(other, name) == pytest.approx(column(alone, name), rel=1e-3)


def count_reductions(data, out):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    calls, run = [], Trainer.train

    def counted(self, track):
        self.forward.register_comm_hook(
            None, lambda state, bucket: calls.append(bucket.is_last()) or allreduce_hook(state, bucket)
        )
        run(self, track)

    Trainer.train = counted
    train("mae", data, out, steps=3, batch_size=16, device_batch_size=2)
    return sum(calls)


def test_gradients_are_reduced_once_per_optimiser_step(colours, tmp_path):
    assert on_ranks(2, count_reductions, colours, tmp_path) == [3, 3]


def test_seven_images_of_two_classes_with_mixup(tmp_path):
    images = colour_folders(tmp_path / "images", 4, {name: COLOURS[name] for name in ("red", "blue")})
    (images / "red" / "00.jpg").unlink()
    changes = {"steps": None, "epochs": 25, "batch_size": 64, "augment": {"mixup": 0.8}, "optim": {"warmup_epochs": 40}}
    run = train("classify", images, tmp_path / "run", **changes)
    rates, metrics = column(run, "lr"), maekit.evaluate(model=run, data=images)
    assert weights(run.path)["head.weight"].shape[0] == 2
    assert (metrics.top1, metrics.top5) == (100, None)
    assert len(rates) == 25 and rates.index(max(rates)) < 6


def test_the_run_folder_and_its_config_repeats_the_run(trained, tmp_path):
    run = trained("vit")
    assert {"config.yaml", "metrics.jsonl", "checkpoints", "model", "report.html"} <= {
        p.name for p in run.path.iterdir()
    }
    assert {"step", "loss", "lr", "images_per_s", "data_wait", "val_loss", "top1"} <= run.metrics()[-1].keys()
    assert yaml.safe_load((run.path / "config.yaml").read_text())["backbone"] == "vit_tiny_patch16_224"
    assert_same_weights(maekit.classify(config=run.path / "config.yaml", out=tmp_path).path, run.path)


@pytest.mark.parametrize("ema", [None, 0.9])
def test_the_best_weights_are_kept(colours, tmp_path, monkeypatch, ema):
    scores = iter([1.0, 3.0, 2.0])
    monkeypatch.setattr(
        SupervisedMethod, "validate", lambda self, network: Validation({"top1": (s := next(scores))}, (s,))
    )
    run = train("classify", colours, tmp_path, validate_every=2, save_every=2, ema=ema)
    best = run.checkpoints / "step-000000004.pt"
    torch.testing.assert_close(weights(run.path), load_model(str(best)).network.state_dict(), atol=0, rtol=0)
    raw = torch.load(best)["objective"]["network.head.weight"]
    assert torch.equal(raw, weights(run.path)["head.weight"]) == (ema is None)


def test_a_frozen_backbone_stays_as_it_is(trained, colours, tmp_path):
    run = train("classify", colours, tmp_path, init=trained("mae"), config="frozen", steps=30, optim={"lr": 0.03})
    before, after = weights(trained("mae").path), weights(run.path)
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    assert maekit.evaluate(model=run, data=colours).top1 > 90


def test_a_cnn_trains_on_two_processes(colours, tmp_path):
    run, _ = on_ranks(2, train, "classify", colours, tmp_path, backbone="test_resnet", steps=60, batch_size=16, ema=0.9)
    assert maekit.evaluate(model=run, data=colours).top1 > 90


def test_a_swin_is_pretrained_at_one_size_and_fine_tuned_at_a_rectangle(trained, colours, tmp_path):
    run = train("classify", colours, tmp_path, init=trained("simmim"), image_size=[20, 28], window_size=3, steps=30)
    assert maekit.evaluate(model=run, data=colours).top1 > 90


def test_multi_label_data_from_a_table_to_thresholded_predictions(tmp_path):
    colours = {"red": (220, 30, 30), "blue": (30, 30, 220), "red;blue": (220, 30, 220), "green": (30, 220, 30)}
    rows = {f"{n}.png": list(colours)[n % 4] for n in range(48)}
    write_files(tmp_path, {name: encoded(noisy(colours[rows[name]], n), "PNG") for n, name in enumerate(rows)})
    (tmp_path / "labels.csv").write_text("file_name,label\n" + "".join(f"{name},{rows[name]}\n" for name in rows))
    shards = maekit.shard(data=tmp_path, out=tmp_path / "shards", source={"label_separator": ";"})
    run = train("classify", shards, tmp_path / "run", steps=60, batch_size=16)
    assert maekit.evaluate(model=run, data=shards).mean_average_precision == pytest.approx(100)
    found = {
        (row["path"], row["label"]) for row in read_csv(maekit.predict(model=run, data=shards, out=tmp_path / "p.csv"))
    }
    assert found == {(name, label) for name in rows for label in rows[name].split(";")}
    assert {
        row["label"] for row in read_csv(maekit.predict(model=run, data=shards, out=tmp_path / "p.csv", threshold=1))
    } == {""}

    from transformers import pipeline

    theirs = pipeline("image-classification", model=str(run.model))(str(tmp_path / "2.png"))
    assert [result["score"] > 0.5 for result in theirs] == [True, True, False]  # sigmoid scores, not softmax


@pytest.mark.parametrize(("balance", "score"), [(False, 0.9), (True, 0.5)])
def test_balancing_takes_the_class_sizes_out_of_the_scores(tmp_path, balance, score):
    same = encoded(noisy((0, 0, 0), 0).point(lambda _: 0))
    images = write_files(tmp_path / "images", {f"{'rare' if n < 2 else 'common'}/{n}.jpg": same for n in range(20)})
    changes = {"balance": balance, "label_smoothing": 0.0, "val_share": 0, "steps": 60, "batch_size": 20}
    run = train("classify", images, tmp_path / "run", **changes)
    rows = read_csv(maekit.predict(model=run, data=images / "rare" / "0.jpg", out=tmp_path / "p.csv"))
    assert float(rows[0]["score"]) == pytest.approx(score, abs=0.04)


@pytest.mark.parametrize("stage", ["mae", "simmim", "classify"])
def test_activation_checkpointing_keeps_less_and_changes_nothing(colours, tmp_path, stage, monkeypatch):
    kept, saved_bytes = [], microbatches._saved_bytes
    monkeypatch.setattr(microbatches, "_saved_bytes", lambda *args: kept.append(saved_bytes(*args)) or kept[-1])
    runs = [
        train(stage, colours, tmp_path / str(on), activation_checkpointing=on, drop_path=0.2) for on in (False, True)
    ]
    assert_same_weights(runs[0].path, runs[1].path, 1e-4)
    assert kept[2] - kept[3] < (kept[0] - kept[1]) / 2


def test_the_device_batch_shrinks_to_fit_memory(colours, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(microbatches, "_host_memory", lambda: 3e6)
    train("mae", colours, tmp_path, batch_size=48, steps=1)
    assert "as 1 x 48" not in (said := capsys.readouterr().err) and "batch      48, as" in said


def test_running_out_of_memory_names_the_setting(colours, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MaekitError, match="Out of memory. Lower --device_batch_size"):
        train("mae", colours, tmp_path)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_follows_fp32(colours, tmp_path, precision, trained):
    run = train("mae", colours, tmp_path, precision=precision)
    assert column(run, "loss") == pytest.approx(column(trained("mae"), "loss"), rel=0.02)
    assert bool(torch.load(max(run.checkpoints.iterdir()))["scaler"]) == (precision == "fp16")


@pytest.mark.parametrize("stage", ["mae", "classify"])
def test_progressive_resolution_ends_at_full_size(colours, tmp_path, monkeypatch, stage):
    sizes, build = [], TrainLoader.build
    monkeypatch.setattr(TrainLoader, "build", lambda *args: sizes.append((b := build(*args)).images.shape[2]) or b)
    run = train(stage, colours, tmp_path, early_sizes=[8, 12])
    assert "8 x 8 px to step 2; 12 x 12 px to step 4; 16 x 16 px to step 6" in run.report.read_text()
    assert sizes == [8, 8, 12, 12, 16, 16]
    assert all(map(math.isfinite, column(run, "loss")))


@pytest.mark.parametrize("stage", ["mae", "simmim", "classify"])
def test_a_step_never_reads_a_result_back_from_the_device(colours, tmp_path, monkeypatch, stage):
    """On a CPU, what would make a GPU wait shows as a call that turns a tensor into Python values."""
    reads, train_step, prepare = [], Trainer.train_step, Method.prepare

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    def watched(self, batches):
        batch = prepare(self.method, next(batches), self.state)  # augmentation makes its choices on the host
        with Watch() if self.state.step < 2 else nullcontext():  # the last step logs
            return train_step(self, iter([batch]))

    monkeypatch.setattr(Method, "prepare", lambda self, batch, state: batch)
    monkeypatch.setattr(Trainer, "train_step", watched)
    ema = 0.9 if stage == "classify" else None
    train(stage, colours, tmp_path, steps=3, log_every=9, validate_every=9, ema=ema, optim={"clip": 1.0})
    assert reads == []


@pytest.mark.parametrize("stage", ["mae", "simmim"])
def test_blocks_compile_without_graph_breaks_and_keep_their_names(colours, tmp_path, monkeypatch, stage, trained):
    compile_module, compiled = torch.nn.Module.compile, []
    strictly = {"backend": "aot_eager", "fullgraph": True}
    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda self, **kw: compiled.append(compile_module(self, **kw, **strictly))
    )
    run = train(stage, colours, tmp_path, compile=True)
    assert len(compiled) == 4
    assert column(run, "loss") == pytest.approx(column(trained(stage), "loss"), rel=1e-3)
    assert weights(run.path).keys() == weights(trained(stage).path).keys()


def watch_resources(data, out):
    process, samples, validate = psutil.Process(), [], SupervisedMethod.validate

    def watched(self, network):
        samples.append((process.memory_info().rss, process.num_fds(), len(process.children())))
        return validate(self, network)

    SupervisedMethod.validate = watched
    train(
        "classify", data, out, val=data, steps=None, epochs=30, batch_size=24, validate_every=2, save_every=2, workers=1
    )
    return samples


def test_memory_and_open_files_level_off_over_thirty_epochs(colours, tmp_path):
    (samples,) = on_ranks(
        1, watch_resources, maekit.shard(data=colours, out=tmp_path / "s", shard_size=8), tmp_path / "run"
    )
    early, late = ([max(values) for values in zip(*part, strict=True)] for part in (samples[5:15], samples[20:]))
    assert len(samples) == 30
    assert late[0] < 1.03 * early[0] and late[1] <= early[1] + 4 and late[2] <= early[2]


@pytest.mark.parametrize("multi_label", [False, True])
def test_balancing_with_smoothing_still_knows_the_common_class(tmp_path, multi_label):
    images = colour_folders(tmp_path / "images", 78, {"red": COLOURS["red"]})
    colour_folders(images, 2, {"blue": COLOURS["blue"]})
    changes = {"balance": True, "label_smoothing": 0.2, "multi_label": multi_label, "steps": 80, "batch_size": 40}
    run = train("classify", images, tmp_path / "run", val_share=0, **changes)
    rows = read_csv(maekit.predict(model=run, data=images, out=tmp_path / "p.csv"))
    assert len(rows) == 80 and all(row["path"].startswith(row["label"]) for row in rows)


def test_a_backbone_with_a_class_token_but_other_parts_still_gets_its_report(colours, tmp_path):
    assert train(
        "classify", colours, tmp_path, backbone="pit_ti_224", image_size=32, patch_size=None, steps=1
    ).report.exists()
