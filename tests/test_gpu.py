import pytest
import torch
from processes import on_ranks
from samples import train

import maekit
from maekit.common.rng import uniform
from maekit.training.trainer import Loop

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
HEAVY = {"augment": {"operations": 2, "mixup": 0.8, "cutmix": 1.0, "erase": 0.25}, "ema": 0.9}


def losses(run):
    return [record["loss"] for record in run.metrics()]


def test_random_draws_are_those_of_the_cpu():
    seeds = torch.randint(2**62, (64,))
    assert torch.equal(uniform(seeds.cuda(), 196, 7).cpu(), uniform(seeds, 196, 7))


@pytest.mark.parametrize(
    "changes", [{"precision": "auto"}, {"precision": "fp16"}, {"precision": "auto", "compile": True}]
)
@pytest.mark.parametrize("stage", ["mae", "simmim", "classify", "distill"])
def test_low_precision_and_compilation_follow_fp32(stage, changes, colours, trained, tmp_path):
    shared = {"optim": {"name": "adamw", "lr": 1e-5}} | ({"teacher": trained("vit")} if stage == "distill" else {})
    exact, quick = (train(stage, colours, tmp_path / str(n), **shared, **more) for n, more in enumerate([{}, changes]))
    assert losses(quick)[-1] == pytest.approx(losses(exact)[-1], rel=0.05)


@pytest.mark.parametrize(("stage", "changes"), [("mae", {}), ("simmim", {}), ("classify", HEAVY)])
def test_a_step_never_waits_for_the_gpu(stage, changes, colours, tmp_path, monkeypatch):
    learn = Loop._learn

    def strictly(self, *args):
        torch.cuda.set_sync_debug_mode("error" if self.step > 1 else "default")
        try:
            learn(self, *args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Loop, "_learn", strictly)
    assert len(losses(train(stage, colours, tmp_path, precision="auto", **changes))) == 6


@pytest.mark.parametrize("speed_up", ["nvjpeg", "copy_stream", "graphs"])
@pytest.mark.parametrize("stage", ["mae", "classify"])
def test_gpu_speed_ups_leave_the_losses_as_they_are(stage, speed_up, colours, tmp_path):
    plain, quick = (
        train(stage, colours, tmp_path / str(on), compile=speed_up == "graphs", gpu={speed_up: on})
        for on in (False, True)
    )
    assert losses(quick) == pytest.approx(losses(plain), rel=0.05)


def test_inference(trained, colours):
    assert maekit.evaluate(model=trained("vit"), data=colours).top1 == 100
    assert maekit.probe(model=trained("vit"), data=colours).linear_top1 == 100


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_give_the_run_of_one(colours, trained, tmp_path):
    run, _ = on_ranks(2, train, "mae", colours, tmp_path)
    assert losses(run) == pytest.approx(losses(trained("mae")), rel=0.01)
