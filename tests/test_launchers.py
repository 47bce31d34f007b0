"""Each way in that the docs name, as a real process."""

import pytest
import yaml
from processes import ROOT, command, succeed
from samples import assert_same_weights, listing, settings, train


@pytest.mark.parametrize(
    ("stage", "launch"),
    [
        ("mae", ["python", ROOT / "pretrain/mae.py"]),
        ("mae", ["accelerate", "launch", "-m", "maekit.pretrain.mae"]),
        ("simmim", ["python", ROOT / "pretrain/simmim.py"]),
        ("classify", ["python", ROOT / "finetune/classify.py"]),
        ("distill", ["python", ROOT / "finetune/distill.py"]),
    ],
)
def test_a_launcher_gives_the_weights_of_the_function(stage, launch, colours, trained, tmp_path):
    teacher = {"teacher": str(trained("vit").path)} if stage == "distill" else {}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings(stage, str(colours), "launched", **teacher)))
    succeed(command(*launch, "--config", "run.yaml", cwd=tmp_path))
    assert_same_weights(tmp_path / "launched", train(stage, colours, tmp_path / "called", **teacher).path)


def test_the_packing_launcher_keeps_every_image(colours, tmp_path):
    succeed(command("python", ROOT / "data/make_shards.py", "--data", colours, "--out", tmp_path))
    assert listing(tmp_path) == listing(colours)
