"""The `publish` command. It uploads a folder that it builds itself, so nothing else of a run can leak."""

import hashlib
import re
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
import torch
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from maekit.cli.command import Command
from maekit.common.console import say
from maekit.common.errors import MaekitError, first_line, require
from maekit.common.outputs import CURVES, empty_folder
from maekit.common.settings import MAIN, Given
from maekit.data.sources.holdout import unseen_part
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.sources import Sources
from maekit.inference.measure import measure
from maekit.inference.metrics import in_words
from maekit.inference.onnx_model import OnnxModel
from maekit.inference.predictor import Predictor
from maekit.models.checkpoint import weights_checksum
from maekit.models.convert.checks import require_same, trial_images
from maekit.models.folder import CARD, DECODER, PICKLED_WEIGHTS, PREPROCESSOR, read_history, save_model
from maekit.models.load import load_model, model_folder, require_classifier
from maekit.models.spec import Model
from maekit.report.card import render_card
from maekit.report.licences import licence_metadata
from maekit.report.plots import curves
from maekit.runtime.config import DeviceConfig
from maekit.runtime.devices import single_process

_ONNX = "model.onnx"
_STALE_FILES = {DECODER, CURVES, PICKLED_WEIGHTS, PREPROCESSOR, _ONNX}  # of a model that is replaced


@dataclass(frozen=True, kw_only=True)
class PublishConfig:
    """Upload a model and its card to the Hugging Face Hub in one commit, as the user of HF_TOKEN or `hf auth login`."""

    model: Given = field(metadata=MAIN)
    """A run folder, a model folder or a checkpoint file."""
    repo: str = field(metadata=MAIN)
    """The repository on the Hub, as USER/NAME."""
    test: Given | None = None
    """Labelled images to score the model on, for the card. Any that it has learnt from are left out."""
    onnx: Given | None = None
    """This model's file from `export --preprocess`, to upload with it."""
    public: bool = False
    """Let anyone see it."""
    overwrite: bool = False
    """Replace the model that the repository already holds."""
    license: str | None = None
    """A Hub licence id. By default that of the starting weights, or none."""
    license_link: str | None = None
    """The address of a licence that is not on the Hub's list."""
    dry_run: bool = field(default=False, metadata=MAIN)
    """Build and check everything, and upload nothing."""
    out: Given | None = None
    """A new folder in which to keep a copy of the upload."""
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        part = r"\w([\w.-]{0,94}\w)?"
        require(
            re.fullmatch(f"{part}/{part}", self.repo, re.ASCII) and not re.search(r"--|\.\.|\.git$", self.repo),
            f"--repo {self.repo!r} must be USER/NAME, in letters, digits and single '-', '_' or '.'.",
        )
        require(
            self.license is None or re.fullmatch(r"[a-z0-9.+_-]+", self.license), "--license takes an id such as mit."
        )
        link = self.license_link
        require(link is None or re.fullmatch(r"https?://\S+", link), "--license_link takes a web address.")


def run(config: PublishConfig) -> str | None:
    """Returns the model's address, or nothing after a dry run."""
    require(config.dry_run or hub.get_token(), "No Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
    copy = None if config.out is None else empty_folder(config.out)
    with tempfile.TemporaryDirectory() as scratch:
        files = _build_upload(config, Path(scratch) / "upload")
        if copy:
            shutil.copytree(files[0].parent, copy, dirs_exist_ok=True)
        listing = ", ".join(f"{file.name} ({file.stat().st_size / 1e3:,.0f} kB)" for file in files)
        visibility = "public" if config.public else "private"
        if config.dry_run:
            say(f"Dry run. The {visibility} repository {config.repo} would get {listing}.")
            return None
        try:
            _upload(config, files)
        except MaekitError:
            raise
        except Exception as error:  # the client passes on whatever its HTTP library raises
            raise MaekitError(_explain(error, config.repo)) from None
    address = f"{hub.constants.ENDPOINT}/{config.repo}"
    say(f"Published {address} ({visibility}): {listing}.")
    return address


def _build_upload(config: PublishConfig, folder: Path) -> list[Path]:
    model = load_model(config.model)
    licence = licence_metadata(config.license, config.license_link, model.spec)
    if config.test is not None:
        model = _with_test_score(require_classifier(model, config.model), config.test, Sources(config.source))
    save_model(Model(model.spec, model.network, model.decoder), folder)  # without the checksums of its images
    images = trial_images(model.spec, 2)
    with torch.no_grad():
        require_same(load_model(str(folder)).network(images), model.network(images), "The folder to upload")
    if config.onnx is not None:
        is_own = OnnxModel(config.onnx).metadata.get("weights") == weights_checksum(model.network)
        require(is_own, f"{config.onnx} is not this model's export with --preprocess.")
        shutil.copyfile(Path(config.onnx).expanduser(), folder / _ONNX)
    history = read_history(source) if (source := model_folder(config.model)) else []
    if history:
        curves(history).save(folder / CURVES)
    card = render_card(model, config.repo, licence, bool(history), config.onnx is not None)
    (folder / CARD).write_text(card, encoding="utf-8")
    return sorted(folder.iterdir())


def _with_test_score(model: Model, data: str, sources: Sources) -> Model:
    require(model.spec.lineage, "--test is for a model that maekit has trained.")
    source = sources.with_labels(sources.open(data, ("test",)))
    held_out = model.held_out["checksums"].numpy().view(np.uint64) if model.held_out else model.trained_on[:0]
    unseen = unseen_part(source, np.concatenate([model.trained_on, held_out]))  # those calibrated it
    if unseen is None:
        raise MaekitError(
            f"The model was trained or validated on every image of {source.name}, so they cannot be its --test."
        )
    with single_process(DeviceConfig(), "publish") as runtime:
        results = measure(Predictor(model, runtime), unseen, "test").results()
    say(in_words(results, "test"))
    *earlier, last = model.spec.lineage
    spec = replace(model.spec, lineage=(*earlier, last | {"test_results": results}))
    return replace(model, spec=spec, network=model.network.cpu())


def _upload(config: PublishConfig, files: list[Path]) -> None:
    api = hub.HfApi()
    try:
        existing = api.model_info(config.repo, files_metadata=True)
    except RepositoryNotFoundError:
        existing = None
        api.create_repo(config.repo, private=not config.public)
    there = {
        file.rfilename: file for file in (existing and existing.siblings) or [] if file.rfilename != ".gitattributes"
    }
    require(
        existing is None or existing.private or config.public,
        f"{config.repo} is public. Add --public to upload to it, or choose another --repo.",
    )
    # An upload whose answer was lost has left exactly these files, and that is no reason to refuse.
    if not all(file.name in there and _is_same(file, there[file.name]) for file in files):
        require(
            not there or config.overwrite, f"{config.repo} already holds files. Add --overwrite to replace its model."
        )
        stale = sorted((_STALE_FILES & there.keys()) - {file.name for file in files})
        if stale:
            say(f"Deleting {', '.join(stale)}, which belonged to the earlier model.")
        additions = [hub.CommitOperationAdd(file.name, file) for file in files]
        api.create_commit(
            config.repo, [*additions, *map(hub.CommitOperationDelete, stale)], commit_message="Upload the model"
        )
    if existing and existing.private and config.public:
        api.update_repo_settings(config.repo, private=False)


def _is_same(file: Path, listed: Any) -> bool:
    """The Hub lists a large file's SHA-256, and a small one's git hash."""
    start = hashlib.sha256() if listed.lfs else hashlib.sha1(b"blob %d\0" % file.stat().st_size)
    with file.open("rb") as data:
        return hashlib.file_digest(data, lambda: start).hexdigest() == (
            listed.lfs.sha256 if listed.lfs else listed.blob_id
        )


def _explain(error: Exception, repository: str) -> str:
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if status == 401:
        return "The Hub refused the token. Run `hf auth login`, or set HF_TOKEN to a valid one."
    if status == 403:
        return f"The token may not write to {repository}. Use a write token, and your own user or organisation name."
    return f"The upload to {repository} failed ({first_line(error)}). It is safe to run the same command again."


publish = Command("publish", PublishConfig, run)
