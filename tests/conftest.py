import os
import shutil
import tempfile
from pathlib import Path

import pytest
from servers import StandInHub


def pytest_configure(config):
    """Before any library is imported: keep the tests off the network and out of the user's caches."""
    home = Path(tempfile.mkdtemp(prefix="maekit-tests-"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    os.environ |= {
        "MAEKIT_CACHE": str(home / "cache"),
        "GLOO_SOCKET_IFNAME": "lo",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(home / "wandb") for kind in ("CACHE", "CONFIG", "DATA")},
        "NO_PROXY": "127.0.0.1,localhost",
    }
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if config.option.markexpr != "published":
        config.hub = StandInHub()
        os.environ |= {
            "OMP_NUM_THREADS": "1",
            "HF_ENDPOINT": config.hub.url,
            "HF_HOME": str(home / "hf"),
            "HF_TOKEN": StandInHub.TOKEN,
            "HF_HUB_DISABLE_XET": "1",
        }


@pytest.fixture
def hub(pytestconfig):
    pytestconfig.hub.reset()
    return pytestconfig.hub


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three classes of 16 images each, told apart by their main colour."""
    from samples import colour_folders

    return colour_folders(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, colours):
    """Small finished runs by name, each made when first asked for."""
    from samples import SWIN, VIT, train

    root, runs = tmp_path_factory.mktemp("runs"), {}
    recipes = {
        "mae": lambda: ("mae", {}),
        "mae_cross": lambda: ("mae", {"decoder": {"kind": "cross"}}),
        "simmim": lambda: ("simmim", {}),
        "vit": lambda: ("classify", {**VIT, "steps": 30}),
        "swin": lambda: ("classify", {**SWIN, "steps": 30}),
        "cnn": lambda: ("classify", {"backbone": "test_resnet", "steps": 30}),
        "deit": lambda: ("distill", {"teacher": get("vit"), "steps": 30}),
    }

    def get(name):
        if name not in runs:
            stage, settings = recipes[name]()
            runs[name] = train(stage, colours, root / name, **settings)
        return runs[name]

    return get
