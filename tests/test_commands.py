import os
import pty
import re
import shlex
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from processes import ROOT, command, succeed
from samples import encoded, noisy, write_files

import maekit
from maekit.common.settings import flat_fields
from maekit.training.run_folder import RunFolder


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mae --epoch 3", "unknown argument --epoch. Did you mean --epochs?"),
        ("mae --optim.lr fast", "optim.lr"),
        ("mae --config typo.yaml", "typo.yaml:2"),
        ("mae --config broken.yaml", "broken.yaml"),
        ("mae --config latin.yaml", "latin.yaml is not UTF-8"),
        ("mae --epochs inf", "--epochs must be a finite number"),
        ("mae --optim.betas [0.9,.nan]", "--optim.betas must be a finite number"),
        ("mae --config vit_bass", "The recipes are"),
        ("mae --data nowhere", "nowhere does not exist"),
        ("mae --data empty", "empty holds no images"),
        ("mae --data ''", "empty string"),
        ("mae --data 'empty/*.tar'", "No tar matches"),
        ("mae --image_size 30", "patch size 4 does not divide the image size 30"),
        ("mae --batch_size 0", "--batch_size must be positive"),
        ("mae --backbone vit_bse_patch16_224", "Did you mean 'vit_base_patch16_224'"),
        ("mae --backbone swin_tiny_patch4_window7_224", "Use `maekit simmim`"),
        ("mae --backbone_args.dept 2", "dept"),
        ("simmim --backbone vit_tiny_patch16_224", "use `maekit mae`"),
        ("simmim --image_size 18", "multiple of 4"),
        ("classify", "--data"),
        ("classify --data digits --backbone vgg11 --image_size 16 --out run", "does not run at this --image_size"),
        ("mae --ema 0.9", "--ema is for classifiers"),
        ("classify --data digits --init runs/none", "runs/none"),
        ("distill --data digits", "--teacher"),
        ("evaluate --data digits", "model"),
        ("predict --model empty --data digits", "not a run or model folder"),
        ("shard --data digits", "out"),
    ],
)
def test_bad_input_is_one_line_before_any_training(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(
        write_files(
            tmp_path,
            {"typo.yaml": b"optim:\n  rate: 1\n", "latin.yaml": b"# \xe9", "broken.yaml": b"a: [", "empty/x.txt": b""},
        )
    )
    stage, *flags = shlex.split(line)
    with pytest.raises(SystemExit) as stop:
        getattr(maekit, stage).main(flags)
    last = capsys.readouterr().err.splitlines()[-1]
    assert stop.value.code == 1 and last.startswith(f"maekit {stage}: ") and message in last
    assert not (tmp_path / "runs").exists()


def configured(stage, line):
    return stage.configure(stage.parser().from_flags(shlex.split(line)))


def test_a_flag_beats_the_recipe_wherever_it_stands():
    before = configured(maekit.mae, "--optim.warmup_epochs 3 --steps 7 --compile --config vit_large")
    assert before == configured(maekit.mae, "--config vit_large --compile true --optim.warmup_epochs=3 --steps 7")
    assert (before.optim.warmup_epochs, before.optim.betas, before.steps, before.epochs) == (3, (0.9, 0.95), 7, None)
    assert configured(maekit.mae, "--config tiny32 --backbone_args.depth 2").backbone_args == {
        "embed_dim": 128,
        "depth": 2,
        "num_heads": 4,
    }
    assert configured(maekit.mae, "--config tiny32 --backbone vit_small_patch16_224").backbone_args == {}
    assert configured(maekit.mae, "--config few_images --optim.base_lr 1.5e-4").optim.lr is None
    assert configured(maekit.classify, "--config vit_base --init x").backbone is None


def test_without_a_recipe_the_data_chooses_one(colours, tmp_path):
    photos = write_files(tmp_path, {f"{n}.jpg": encoded(noisy((9, 9, 9), n, (200, 150))) for n in range(3)})
    assert maekit.mae.configure({"data": colours}).image_size == 32
    assert maekit.mae.configure({"data": photos}).batch_size == 64
    assert maekit.mae.configure({"data": photos, "init": "x"}).image_size is None


@pytest.mark.parametrize(
    ("stage", "side", "flags", "expected"),
    [
        ("mae", 28, {}, (32, 4)),
        ("mae", 64, {}, (64, 8)),
        ("mae", 100, {}, (96, 12)),
        ("mae", 500, {}, (128, None)),
        ("mae", 64, {"image_size": 16}, (16, 4)),
        ("mae", 64, {"patch_size": 2}, (32, 2)),
        ("mae", 200, {"patch_size": 14}, (126, 14)),
        ("mae", 32, {"teacher": "x"}, (32, 4)),
        ("distill", 500, {"backbone": "vit_base_patch16_384"}, (None, None)),
        ("simmim", 50, {}, (48, 3)),
        ("simmim", 100, {}, (96, 3)),
        ("classify", 64, {}, (64, None)),
        ("classify", 28, {}, (48, None)),
        ("distill", 100, {}, (96, 12)),
    ],
)
def test_a_default_recipe_is_fitted_to_the_size_of_the_images(stage, side, flags, expected, tmp_path, capsys):
    files = {f"{n % 2}/{n}.jpg": encoded(noisy((9, 9, 9), n, (side, side))) for n in range(4)}
    config = getattr(maekit, stage).configure({"data": write_files(tmp_path, files), **flags})
    assert (config.image_size, config.patch_size) == expected
    assert (f"about {side} px" in capsys.readouterr().err) == (side not in (28, 200, 500) and "image_size" not in flags)


@pytest.mark.parametrize("name", maekit.COMMANDS)
def test_every_flag_has_help_and_is_documented_and_the_main_ones_come_first(name, capsys):
    with pytest.raises(SystemExit):
        getattr(maekit, name).main(["--help"])
    shown = capsys.readouterr().out
    flags = {f"--{setting}" for setting, _ in flat_fields(getattr(maekit, name).config_type)}
    groups = {flag.partition(".")[0] for flag in flags if "." in flag}
    for group in groups:  # a group's own flag, which takes a file, has no type
        shown = re.sub(rf"^  {group} CONFIG .*\n", "", shown, flags=re.MULTILINE)
    helps = dict(re.findall(r"^  (--[\w.]+) \S+(.*?)\((?:required|type:)", shown, re.MULTILINE | re.DOTALL))
    assert {flag for flag, text in helps.items() if text.strip()} == flags
    assert flags <= set(re.findall(r"--[\w.]*\w", (ROOT / "docs" / "settings.md").read_text()))
    assert next(iter(helps)) in ("--data", "--model", "--out")


def test_the_package_and_its_help_import_nothing_heavy():
    code = "import sys, maekit.__main__ as m\ntry: m.main()\nfinally: assert not {'torch', 'numpy'} & set(sys.modules)"
    assert "reconstruct" in succeed(command("python", "-c", code, "--help"))


def test_accelerate_launch_with_no_arguments_learns(tmp_path):
    said = succeed(command("accelerate", "launch", ROOT / "pretrain" / "mae.py", cwd=tmp_path))
    records = RunFolder(tmp_path / "runs" / "mae-digits").metrics()
    assert "scikit-learn's handwritten digits" in said and "images/s" in said
    assert records[-1]["loss"] < 0.7 * records[0]["loss"]


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    succeed(command("python", "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"maekit"}
    where = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site"), "HF_HUB_OFFLINE": "1"}
    assert str(tmp_path) in succeed(command("python", "-c", "import maekit; print(maekit.__file__)", **where))
    said = succeed(command("python", "-m", "maekit", "demo", "--out", "demo", **where))
    assert float(re.findall(r"distilled student +([\d.]+)", said)[0]) > 85
    assert said.endswith("Report: demo/distill/report.html\n")


def test_a_terminal_gets_a_progress_bar_under_the_launcher(tmp_path):
    ours, theirs = pty.openpty()
    launcher = [Path(sys.executable).parent / "accelerate", "launch", ROOT / "pretrain" / "mae.py"]
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "80", "PYTHONUTF8": "1"}, b""
    flags = ["--steps", "3", "--threads", "1"]
    with subprocess.Popen([*launcher, *flags], cwd=tmp_path, env=environment, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):  # how a terminal says that its program has gone
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0 and "━" in shown.decode() and "data wait" in shown.decode()


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")
@pytest.mark.parametrize(
    ("asked", "spins"), [({}, 3000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_idle_threads_sleep_soon_unless_the_user_has_chosen(asked, spins):
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name} | {"OMP_DISPLAY_ENV": "verbose"}
    shown = subprocess.run([sys.executable, "-c", "import maekit, torch"], env=env | asked, capture_output=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown.stderr.decode()
