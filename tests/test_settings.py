"""Every training flag changes the result, is named in a notice, or only says how a run is carried out."""

import json
import re
from collections import Counter
from functools import cache
from operator import attrgetter

import pytest
import yaml
from processes import ROOT
from samples import COLOURS, SWIN, assert_same_weights, colour_folders, settings, train, write_files

import maekit
from maekit.cli.recipes import combine
from maekit.common.settings import EXECUTION, flat_fields, names_of
from maekit.data.sources import folders
from maekit.finetune.distill import Distill
from maekit.finetune.supervised import SupervisedMethod
from maekit.models import load
from maekit.pretrain.masked import MaskedPretraining
from maekit.report.page import Report
from maekit.training.optim.schedule import OptimConfig
from maekit.training.stage import Stage

TIMINGS = ("images_per_s", "data_wait", "seconds")
CNN = {"backbone": "test_resnet"}
RAND_AUGMENT = {"augment": {"operations": 2}}
CROSS = {"decoder": {"kind": "cross"}}
# A stage and its settings. In braces are the names of fixtures.
SET_UPS = {
    "mae": ("mae", {}),
    "cross decoder, shards, validation": ("mae", {**CROSS, "data": "{shards}", "val": "{other}"}),
    "continued mae": ("mae", {"init": "{mae}"}),
    "taught mae": ("mae", {**CROSS, "teacher": "{vit}"}),
    "simmim": ("simmim", {"drop_path": 0.2, "data": "{splits}"}),
    "vit": ("classify", {"drop_path": 0.2, "optim": {"lr": None, "base_lr": 0.1}, **RAND_AUGMENT}),
    "calibrated": ("classify", {"val": "{many}"}),
    "self-trained cnn": ("classify", {"init": "{cnn}", "unlabeled": "{other}", "optim": {"name": "adamw"}}),
    "cnn, table": ("classify", {**CNN, "optim": {"name": "muon"}, "data": "{table}"}),
    "frozen, lars": (
        "classify",
        {"init": "{mae}", "freeze_backbone": True, "optim": {"name": "lars", "schedule": "step"}, "steps": 10},
    ),
    "distill": ("distill", {"teacher": "{vit}", "unlabeled": "{other}", "cache": {"views": 1}}),
    "swin without labels": ("distill", {**SWIN, "teacher": "{vit}", "data": "{flat}", "loss": "hard"}),
}
# For each flag, values to try. The first that differs from the set-up's own is used.
TRIALS = {
    "data": ["{other}"],
    "val": ["{small}"],
    "init": ["{vit}"],
    "teacher": ["{swin}"],
    "unlabeled": ["{flat}"],
    "epochs": [1],
    "steps": [4],
    "batch_size": [6],
    "validate_every": [1],
    "seed": [1],
    "backbone": ["test_vit"],
    "backbone_args": [{"drop_rate": 0.5}],
    "image_size": [24],
    "patch_size": [2, 4],
    "window_size": [2],
    "early_sizes": [[8]],
    "drop_path": [0.5],
    "skip_dropped_paths": [True],
    "ema": [0.5],
    "optim.name": ["lars", "adamw"],
    "optim.lr": [0.02],
    "optim.base_lr": [0.02],
    "optim.weight_decay": [0.9],
    "optim.betas": [[0.5, 0.5]],
    "optim.warmup_epochs": [0],
    "optim.schedule": ["linear"],
    "optim.min_lr": [1e-3],
    "optim.layer_decay": [0.5],
    "optim.head_scale": [3],
    "optim.clip": [1e-3],
    "optim.muon_momentum": [0.5],
    "optim.muon_convolutions": [True],
    "teacher_size": [8],
    "teacher_share": [0.5],
    "hog": [0.5],
    "crop.min_scale": [0.3],
    "crop.max_aspect": [2],
    "crop.flip": [True],
    "crop.turn": [True],
    "pixels.range": [[0, 200]],
    "pixels.channels": [1],
    "pixels.fit": ["whole"],
    "source.image_field": ["mirror"],
    "source.label_field": ["shade"],
    "source.label_separator": ["e"],
    "source.class_names": ["{names}"],
    "source.open_shards": [3],
    "source.labels": ["{relabelled}"],
    "source.splits": [False],
    "source.group_field": ["shade"],
    "augment.repeats": [2],
    "augment.operations": [4],
    "augment.magnitude": [2],
    "augment.erase": [1.0],
    "augment.mixup": [1.0],
    "augment.cutmix": [1.0],
    "mask_ratio": [0.3],
    "norm_pix_loss": [False],
    "predict_ratio": [0.2],
    "local_start": [True],
    "decoder.kind": ["cross", "self"],
    "decoder.width": [32],
    "decoder.depth": [1],
    "decoder.heads": [4],
    "decoder.mlp_ratio": [2],
    "decoder.hog": [0.5],
    "val_share": [0.3],
    "folds": [2],
    "calibrate": [False],
    "freeze_norms": [True],
    "minutes": [0.001],
    "second_teacher": ["{swin}"],
    "teacher_once": [True],
    "unlabeled_count": [9],
    "distill_token": [False],
    "label_smoothing": [0.4],
    "balance": [True],
    "multi_label": [True],
    "pool": ["avg"],
    "freeze_backbone": [True, False],
    "unlabeled_share": [0.3],
    "loss": ["hard", "soft"],
    "alpha": [0.2],
    "temperature": [4],
    "cache.views": [1, 2],
    "cache.top_k": [1],
}
FLAGS = {
    flag: flag in names_of(getattr(maekit, stage).config_type, EXECUTION)
    for stage, _ in SET_UPS.values()
    for flag, _ in flat_fields(getattr(maekit, stage).config_type)
}


@pytest.fixture(scope="module")
def places(tmp_path_factory, colours, trained):
    root = tmp_path_factory.mktemp("places")
    files = sorted(colour_folders(root / "table", 6).glob("*/*"))
    rows = [
        f"{file},{other},{file.parent.name},{n % 3}"
        for n, (file, other) in enumerate(zip(files, files[::-1], strict=True))
    ]
    write_files(root, {"table/t.csv": "\n".join(["file_name,mirror,label,shade", *rows[2:]]).encode()})
    write_files(root, {"names.txt": b"red\ngreen\nblue"})
    uneven = colour_folders(colour_folders(root / "uneven", 6), 12, {"red": COLOURS["red"]})
    lines = (f"{file},{list(COLOURS)[n % 3]}\n" for n, file in enumerate(sorted(uneven.glob("*/*"))))
    (root / "relabelled.csv").write_text("".join(lines))
    for split, each in (("train", 5), ("test", 9)):
        colour_folders(root / "splits" / split, each, {name: (*colour[:2], each) for name, colour in COLOURS.items()})
    return {
        "colours": uneven,
        "relabelled": root / "relabelled.csv",
        "splits": root / "splits",
        "other": colour_folders(root / "other", 7, {name: (9, *colour[1:]) for name, colour in COLOURS.items()}),
        "small": colour_folders(root / "small", 5, {name: (8, *colour[1:]) for name, colour in COLOURS.items()}),
        "many": colour_folders(root / "many", 11, {name: (7, *colour[1:]) for name, colour in COLOURS.items()}),
        "flat": write_files(root / "flat", {f"{n}.jpg": file.read_bytes() for n, file in enumerate(files)}),
        "shards": maekit.shard(data=colours, out=root / "shards", shard_size=8, workers=1),
        "table": root / "table/t.csv",
        "names": root / "names.txt",
        **{name: trained(name).path for name in ("mae", "vit", "swin", "cnn")},
    }


@cache
def parser_of(stage):
    return Stage.parser(getattr(maekit, stage))


def flags_of(set_up, out):
    stage, changes = SET_UPS[set_up]
    keywords = settings(stage, out=out, **{"data": "{colours}", "steps": 5, "device_batch_size": 8} | changes)
    return parser_of(stage).from_keywords(keywords)


def train_with(stage, flags, places):
    """The final weights, the model's description and the logged values."""
    flags = {name: value.format(**places) if isinstance(value, str) else value for name, value in flags.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(getattr(maekit, stage), "parser", lambda: parser_of(stage))
        patch.setattr("maekit.training.run.render", lambda *_: "")  # reports take longer than this training
        for method in (MaskedPretraining, SupervisedMethod, Distill):
            patch.setattr(method, "report", lambda *_: Report())
        run = getattr(maekit, stage)(**flags)
    logged = [{name: value for name, value in record.items() if name not in TIMINGS} for record in run.metrics()]
    description = json.loads((run.model / "config.json").read_text())
    return hash((run.model / "model.safetensors").read_bytes()), description, logged


@pytest.fixture(scope="module")
def unchanged(places, tmp_path_factory):
    return cache(lambda name: train_with(SET_UPS[name][0], flags_of(name, tmp_path_factory.mktemp("run")), places))


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_changes_the_result_or_gets_a_notice_or_is_about_execution(flag, places, unchanged, tmp_path, capsys):
    if FLAGS[flag]:
        listed = (ROOT / "docs/settings.md").read_text().partition("how a run is carried out")[2].partition("\n## ")[0]
        assert f"`--{flag}`" in listed and flag not in TRIALS
        return
    outcomes = {}
    for set_up, (stage, _) in SET_UPS.items():
        command, flags = getattr(maekit, stage), flags_of(set_up, tmp_path / set_up)
        if flag not in dict(flat_fields(command.config_type)):
            continue
        if flag == "source.splits" and flags["data"] != "{splits}":  # it holds already where there are no splits
            continue
        before, usual = unchanged(set_up), attrgetter(flag)(command._resolve(parser_of(stage), flags)[0])
        value = next(value for value in TRIALS[flag] if value != usual)
        capsys.readouterr()
        try:
            changed = train_with(stage, combine(flags, {flag: value}), places) != before
        except maekit.MaekitError:
            outcomes[set_up] = "refused"
            continue
        noticed = f"--{flag} has no effect" in capsys.readouterr().err
        if value is False and not changed:  # a switch that is off is never untrue
            continue
        outcomes[set_up] = "wrong" if changed == noticed else "acts" if changed else "noticed"
    assert "wrong" not in outcomes.values(), outcomes
    assert "acts" in outcomes.values(), outcomes


@pytest.mark.parametrize("given_in", ["flags", "own file", "recipe", "run folder"])
def test_only_the_users_own_settings_get_notices_and_the_summary_says_what_runs(given_in, colours, tmp_path, capsys):
    idle = {"optim": {"name": "muon"}, "compile": True, "patch_size": 4, "gpu": {"nvjpeg": True}}
    keywords = {"config": "tiny32_fast", "data": str(colours), "out": str(tmp_path / "run"), "steps": 1, **CNN}
    if given_in == "own file":
        (tmp_path / "own.yaml").write_text(yaml.safe_dump(keywords | idle))
        keywords = {"config": tmp_path / "own.yaml"}
    if given_in == "run folder":
        keywords = {"config": maekit.classify(**keywords).path / "config.yaml", "out": tmp_path / "again"}
    maekit.classify(**keywords | (idle if given_in == "flags" else {}))
    said = capsys.readouterr().err
    noticed = set(re.findall(r"--(\S+) (?:has no effect|is cut)", said))
    assert noticed == (
        {"optim.name", "compile", "patch_size", "gpu.nvjpeg"} if given_in in ("flags", "own file") else set()
    )
    assert ", AdamW, peak" in said and not re.search(r"^(schedule.*Muon|precision.*compiled|sizes)", said, re.MULTILINE)


def test_the_defaults_in_a_groups_dataclass_get_no_notice(colours, tmp_path, capsys):
    train("mae", colours, tmp_path, optim=OptimConfig(lr=1e-3, head_scale=2))
    assert re.findall(r"--(\S+) (?:has no effect|is cut)", capsys.readouterr().err) == ["optim.head_scale"]


def test_head_scale_reaches_the_head_of_a_frozen_run(trained, colours, tmp_path):
    frozen = {"init": trained("mae"), "freeze_backbone": True}
    scaled = train("classify", colours, tmp_path / "scaled", optim={"lr": 1e-3, "head_scale": 10}, **frozen)
    assert_same_weights(
        scaled.path, train("classify", colours, tmp_path / "raised", optim={"lr": 1e-2}, **frozen).path, 1e-5
    )


@pytest.mark.parametrize("stage", ["mae", "classify", "distill"])
def test_choosing_a_recipe_opens_nothing_twice(stage, trained, colours, tmp_path, monkeypatch):
    flags = {"init": trained("mae")} | ({"teacher": trained("vit"), "unlabeled": colours} if stage == "distill" else {})
    opened, read_folder, list_files = Counter(), load._read_folder, folders.files_source
    monkeypatch.setattr(load, "_read_folder", lambda *args: opened.update([args[0]]) or read_folder(*args))
    monkeypatch.setattr(folders, "files_source", lambda *args: opened.update([args[0]]) or list_files(*args))
    getattr(maekit, stage)(data=colours, out=tmp_path, steps=1, **flags)
    assert list(opened.values()) == [1] * (3 if stage == "distill" else 2)


def test_flags_are_judged_with_the_recipe_and_the_weights(trained, colours, tmp_path, capsys):
    assert maekit.mae(data=colours, out=tmp_path / "a", steps=1, mask_ratio=0.2, decoder={"width": 72}).model.exists()
    train("mae", colours, tmp_path / "b", init=trained("mae_cross"), decoder={"hog": 0})
    assert "--decoder.hog has no effect: the decoder comes from --init" in capsys.readouterr().err
    with pytest.raises(maekit.MaekitError, match="Use `maekit simmim`"):
        train("mae", colours, tmp_path / "c", init=trained("simmim"))
