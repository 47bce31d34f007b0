"""The pretraining step, from a float batch to new weights, against transformers."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

import maekit
from benchmarks.race import DEVICE, ON_GPU, Round, compile_layers, lasting_runtime, race
from maekit.data.batch import Batch
from maekit.data.images.preprocessing import Preprocessing
from maekit.models.spec import Model, ModelSpec, build
from maekit.objectives.classification import Classification, LabelLoss
from maekit.objectives.drop_path import skip_dropped_paths
from maekit.objectives.mae.decoders import DecoderConfig
from maekit.objectives.mae.model import MaskedAutoencoder
from maekit.objectives.objective import Objective
from maekit.objectives.simmim import SimMIM
from maekit.runtime.devices import Runtime
from maekit.training.compilation import compile_blocks
from maekit.training.optim.schedule import OptimConfig
from maekit.training.state import TrainState

Case = Literal["mae_base", "mae_base_fast", "mae_32", "simmim"]
# Image size, then the batch and the steps per round on a CPU and on a GPU.
_SHAPES = {
    "mae_base": (224, (16, 1), (256, 20)),
    "mae_base_fast": (224, (32, 1), (256, 5)),
    "mae_32": (32, (256, 6), (2048, 20)),
    "simmim": (192, (16, 2), (128, 20)),
}
SMALL_VIT = {"patch_size": 4, "embed_dim": 128, "depth": 6, "num_heads": 4}
SMALL_VIT_MAE = {
    "image_size": 32,
    "patch_size": 4,
    "hidden_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "intermediate_size": 512,
    "decoder_hidden_size": 128,
    "decoder_num_hidden_layers": 2,
    "decoder_num_attention_heads": 4,
    "decoder_intermediate_size": 512,
}


def main(cases: tuple[Case, ...] = get_args(Case), rounds: int = 5, tuned_only: bool = False) -> None:
    """Time the MAE and SimMIM steps against transformers' models, on the same mathematics but for `_fast`.

    Args:
        cases: What to time.
        rounds: Turns for each contender.
        tuned_only: Leave out the peer's uncompiled forms.
    """
    for case in cases:
        contenders = {"maekit": fast_schedule if case == "mae_base_fast" else partial(ours, case)}
        if case == "simmim":
            contenders["maekit, swin_tiny_fast (128 px)"] = partial(ours, case, 128)
        for attention, compiled in itertools.product(("sdpa", "eager"), (True,) if tuned_only else (False, True)):
            name = f"transformers, bf16, {attention}" + ", compiled" * compiled
            contenders[name] = partial(peer, case, True, attention, compiled)
        if not ON_GPU and not torch.cpu._is_avx512_bf16_supported():
            contenders["transformers, fp32, eager"] = partial(peer, case, False, "eager", False)
        race(case, contenders, rounds)


def dropped_paths(rounds: int = 5) -> None:
    """Time a compiled ViT-B classifier's step at ViT-L's drop path of 0.2, with and without skipping."""
    race("drop path 0.2", {"skipped": partial(_dropping, True), "computed": partial(_dropping, False)}, rounds)


def _dropping(skip: bool) -> Round:
    vit = new_model(
        ModelSpec("vit_base_patch16_224", Preprocessing((224, 224)), classes=("a", "b")), drop_path_rate=0.2
    )
    if skip:
        skip_dropped_paths(vit.network)
    return training_round(Classification(vit, LabelLoss()), [224], *_SHAPES["mae_base"][1 + ON_GPU])


def new_model(spec: ModelSpec, **training_args: Any) -> Model:
    return Model(spec, build(spec, **training_args))


class Step:
    """What the trainer does with a prepared batch, on one device."""

    def __init__(
        self,
        objective: Objective,
        runtime: Runtime,
        compiled: bool,
        optim: OptimConfig | None = None,
        ema: float | None = None,
    ) -> None:
        runtime.choose_kernels(objective.to(DEVICE), training=True)
        self.runtime = runtime
        self.state = TrainState(objective, optim or OptimConfig(), runtime, ema)
        if compiled:
            compile_blocks(objective, runtime)

    def __call__(self, batch: Batch) -> Tensor:
        self.state.begin_step()
        with self.runtime.autocast():
            loss = self.state.objective(batch)["loss"]
        self.state.optimiser.backward(loss)
        return self.state.update(1e-4)


def training_round(
    objective: Objective,
    sizes: Sequence[int],
    count: int,
    steps: int,
    compiled: bool = True,
    optim: OptimConfig | None = None,
) -> Round:
    """`steps` steps at each image size."""
    step = Step(objective, lasting_runtime(workers=0), compiled, optim)
    targets = torch.rand(count, len(objective.spec.classes), device=DEVICE).softmax(dim=1)
    batches = [Batch(torch.randn(count, 3, size, size, device=DEVICE), targets, torch.arange(count)) for size in sizes]

    def run() -> int:
        for batch, _ in itertools.product(batches, range(steps)):
            step(batch)
        return len(batches) * steps * count

    return run


def ours(case: Case, size: int | None = None) -> Round:
    size = size or _SHAPES[case][0]
    if case == "simmim":
        spec = ModelSpec("swin_tiny_patch4_window7_224", Preprocessing((size, size)), {"window_size": size // 32})
        objective = SimMIM(new_model(spec, drop_path_rate=0.0))
    else:
        small = case == "mae_32"
        vit = new_model(ModelSpec("vit_base_patch16_224", Preprocessing((size, size)), SMALL_VIT if small else {}))
        objective = MaskedAutoencoder(vit, DecoderConfig("self", 128, 2, 4) if small else DecoderConfig())
    return training_round(objective, [size], *_SHAPES[case][1 + ON_GPU])


def fast_schedule() -> Round:
    """Equal numbers of steps at each size of the shipped recipe."""
    recipe = maekit.mae.configure({"config": "vit_base_fast"})
    vit = new_model(ModelSpec(recipe.backbone, Preprocessing((recipe.image_size,) * 2)))
    objective = MaskedAutoencoder(vit, recipe.decoder, recipe.mask_ratio, True, recipe.predict_ratio)
    sizes, shape = (*recipe.early_sizes, recipe.image_size), _SHAPES["mae_base_fast"][1 + ON_GPU]
    return training_round(objective, sizes, *shape, optim=recipe.optim)


def peer(case: Case, bf16: bool, attention: str, compiled: bool) -> Round:
    from transformers import SwinConfig, SwinForMaskedImageModeling, ViTMAEConfig, ViTMAEForPreTraining

    size, (count, steps) = _SHAPES[case][0], _SHAPES[case][1 + ON_GPU]
    inputs = {"pixel_values": torch.randn(count, 3, size, size, device=DEVICE)}
    if case == "simmim":
        config = SwinConfig(image_size=size, window_size=6, drop_path_rate=0.0, attn_implementation=attention)
        model = SwinForMaskedImageModeling(config)
        squares = torch.rand(count, size // 32, size // 32, device=DEVICE) < 0.6
        inputs["bool_masked_pos"] = squares.repeat_interleave(8, 1).repeat_interleave(8, 2).flatten(1)
    else:
        shape = SMALL_VIT_MAE if case == "mae_32" else {}
        config = ViTMAEConfig(norm_pix_loss=True, attn_implementation=attention, **shape)
        model = ViTMAEForPreTraining(config)
    model.to(DEVICE).train()
    if compiled:
        compile_layers(model)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def run() -> int:
        for _ in range(steps):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
                loss = model(**inputs).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        return steps * count

    return run
