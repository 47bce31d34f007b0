"""From what the user typed as M to a model with its weights."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import timm
from safetensors import SafetensorError
from safetensors.torch import load_file

from maekit.common.clock import clock_stopped
from maekit.common.errors import MaekitError, first_line, require
from maekit.data.images.geometry import Size
from maekit.models.checkpoint import VERSION_KEY, read_tensors
from maekit.models.convert.from_official import read_official
from maekit.models.convert.from_transformers import read_transformers
from maekit.models.convert.keys import under
from maekit.models.folder import CARD, CONFIG, DECODER, PICKLED_WEIGHTS, PREPROCESSOR, WEIGHTS, read_timm_folder
from maekit.models.spec import Model, ModelSpec, build, load_strictly

_FILE_ENDINGS = (".pt", ".pth", ".bin", ".safetensors")


def load_model(name: str, image_size: Size | None = None) -> Model:
    """A run folder, a model folder, a checkpoint file or a Hub id. The network is in evaluation mode.

    `image_size` is the size that the user asked for. It settles the size of weights that do not state one.
    """
    path = Path(name).expanduser()
    require(path.suffix.lower() != ".onnx", f"{name} is an export, which only `predict` and `evaluate` take.")
    try:
        if folder := model_folder(name):
            model = _read_folder(folder, name, image_size)
        elif path.is_file():
            model = _read_file(path, image_size)
        else:
            require(
                not (path / "checkpoints").exists(), f"The run {name} has not finished. Name one of its checkpoints."
            )
            require(not path.exists(), f"{name} is not a run or model folder: it has no {CONFIG}.")
            model = _download(name, image_size)
    except (SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise MaekitError(f"The model {name} is damaged or incomplete: {first_line(error)}") from None
    model.network.eval()
    spec = model.spec
    if len(spec.classes) == 1:  # the softmax of one logit is always 1
        spec = replace(spec, multi_label=True)
    if spec.preprocessing.channels not in (1, 3) and not spec.preprocessing.value_range:
        spec = replace(
            spec, preprocessing=replace(spec.preprocessing, value_range=((0, 255),) * spec.preprocessing.channels)
        )
    return replace(model, spec=spec)


def require_classifier(model: Model, name: str) -> Model:
    require(
        model.spec.classes, f"{name} is an encoder with no trained head. Run `maekit classify --init {name}` first."
    )
    return model


def model_folder(name: str) -> Path | None:
    path = Path(name).expanduser()
    candidates = [path.parent] if path.name == WEIGHTS else [path, path / "model"]
    return next((folder for folder in candidates if (folder / CONFIG).is_file()), None)


def _read_folder(folder: Path, origin: str, image_size: Size | None) -> Model:
    config: dict[str, Any] = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
    safe = (folder / WEIGHTS).exists()
    require(safe or (folder / PICKLED_WEIGHTS).exists(), f"{origin} has no {WEIGHTS}.")
    if "architecture" in config:
        model = read_timm_folder(folder, config, origin)
    else:
        weights = load_file(folder / WEIGHTS) if safe else read_tensors(folder / PICKLED_WEIGHTS)
        model = read_transformers(folder, config, weights, origin, image_size)
    card = (hub.metadata_load(folder / CARD) or {}) if (folder / CARD).exists() else {}
    stated = card.get("license_name") or card.get("license")
    return replace(model, spec=replace(model.spec, license=stated or model.spec.license))


def _read_file(file: Path, image_size: Size | None) -> Model:
    stored = load_file(file) if file.suffix == ".safetensors" else read_tensors(file)
    if VERSION_KEY not in stored:
        return read_official(stored, file, image_size)
    return _from_checkpoint(stored, str(file))


def _from_checkpoint(stored: dict[str, Any], origin: str) -> Model:
    spec = ModelSpec.from_json(json.loads(stored["model"]))
    network = build(spec)
    load_strictly(network, stored["average"] or under("network.", stored["objective"]), origin)
    return Model(spec, network, under("decoder.", stored["objective"]))


def _download(name: str, image_size: Size | None) -> Model:
    repository = name.removeprefix("hf-hub:")
    if "/" not in repository and timm.is_model(repository):
        repository = f"timm/{_with_tag(repository)}"
    is_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository) and not repository.endswith(_FILE_ENDINGS)
    require(is_id and not Path(repository).parent.exists(), f"The model {name} does not exist. Check the path.")

    try:
        with clock_stopped():
            folder = _fetch_at_one_commit(repository)
    except hub.errors.GatedRepoError:
        raise MaekitError(
            f"{repository} is gated. Accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except MaekitError:
        raise
    except Exception as error:  # the client passes on whatever its HTTP library raises
        raise MaekitError(
            f"{name} is neither a path that exists nor a Hub model in reach: {first_line(error)}"
        ) from None
    model = _read_folder(folder, name, image_size)
    return replace(model, spec=replace(model.spec, base_model=repository))


def _fetch_at_one_commit(repository: str) -> Path:
    """Returns the folder in the Hub's cache. A file is left out only if the Hub has said that there is none."""
    config = Path(hub.hf_hub_download(repository, CONFIG))
    commit = config.parent.name

    def fetch(file: str) -> bool:
        if hub.try_to_load_from_cache(repository, file, revision=commit) is hub._CACHED_NO_EXIST:
            return False
        try:
            return bool(hub.hf_hub_download(repository, file, revision=commit))
        except hub.errors.RemoteEntryNotFoundError:
            return False
        except hub.errors.GatedRepoError:
            raise
        except Exception as error:
            raise MaekitError(f"Could not fetch {file} of {repository}: {first_line(error)} Try again.") from None

    stored = json.loads(config.read_text(encoding="utf-8"))
    if not fetch(WEIGHTS):
        fetch(PICKLED_WEIGHTS)
    if stored.get("maekit", {}).get("pretraining"):
        fetch(DECODER)
    if "architecture" not in stored:
        fetch(PREPROCESSOR)
    fetch(CARD)
    return config.parent


def _with_tag(architecture: str) -> str:
    default = timm.get_pretrained_cfg(architecture)
    return architecture if "." in architecture or not default else f"{architecture}.{default.tag}"
