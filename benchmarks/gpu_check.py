"""`make gpu-check`: the GPU tests and each speed setting beside the peer, in one file. It downloads nothing."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import maekit

_SECONDS = 540  # for all parts; each gets an equal share of what is left
_PHOTOS = 1024


def check(out: Path, parts: Mapping[str, list[str]], seconds: float) -> bool:
    """Run each part, and write all that it printed. One that fails or overruns does not stop the others."""
    deadline, passed = time.monotonic() + seconds, True
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    out.write_text(f"# GPU check\n\ntorch {torch.__version__}, CUDA {torch.version.cuda}, GPUs: {gpus}\n")
    for done, (title, arguments) in enumerate(parts.items()):
        limit = (deadline - time.monotonic()) / (len(parts) - done)
        print(f"{title}, for at most {limit:.0f} s", flush=True)
        # `timeout` ends the part's own children too.
        command = ["timeout", "--signal=KILL", f"{max(1, limit):.0f}", sys.executable, "-u", *arguments]
        part = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        outcome = {0: "finished", -9: "out of time", 137: "out of time"}.get(part.returncode, "failed")
        passed &= part.returncode == 0
        with out.open("a") as file:
            file.write(f"\n## {title}: {outcome}\n\n```\n{part.stdout}```\n")
    return passed


def _made_up_photos(folder: Path) -> None:
    """Blurred noise, of the size and about the bytes of an ImageNet photo."""
    chance = np.random.default_rng(0)
    for number in range(_PHOTOS):
        small = Image.fromarray(chance.integers(256, size=(94, 125, 3), dtype=np.uint8))
        small.resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=90)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("No CUDA device found.")
    with tempfile.TemporaryDirectory() as photos, tempfile.TemporaryDirectory() as shards:
        _made_up_photos(Path(photos))
        maekit.shard(data=photos, out=shards)
        parts = {
            "Tests": ["-m", "pytest", "-v", "-n", "4", "--tb=short", "-m", "gpu", "tests/test_gpu.py"],
            "The step beside the peer": [
                *("-m", "benchmarks", "step", "--cases=[mae_base,mae_base_fast]", "--rounds=1", "--tuned_only=true")
            ],
            "Each setting": ["-m", "benchmarks", "gpu", f"--shards={shards}", "--recipes=[vit_base]", "--steps=60"],
        }
        passed = check(Path("gpu-check.md"), parts, _SECONDS)
    print("The results are in gpu-check.md.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
