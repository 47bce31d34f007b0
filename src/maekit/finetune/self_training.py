"""`classify --unlabeled`: the model also learns from its own guesses, as objectives/pseudo_labels.py picks them."""

from dataclasses import replace

import torch

from maekit.common.errors import require
from maekit.common.lru import LruCache
from maekit.data.batch import Batch
from maekit.data.loading.sampler import Sampler
from maekit.finetune.from_labels import ONE_LABEL_ONLY, ClassifyConfig, FromLabels
from maekit.models.spec import Model
from maekit.objectives.classification import LabelLoss
from maekit.objectives.pseudo_labels import PseudoLabelled
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.state import TrainState
from maekit.training.teacher import Teacher

_USUAL_EMA = 0.99


class SelfTraining(FromLabels):
    """A moving average of the weights guesses from the plain crop, and the network learns from an augmented one."""

    objective: PseudoLabelled

    def __init__(self, config: ClassifyConfig, inputs: Inputs, runtime: Runtime) -> None:
        require(not config.freeze_backbone, "With --freeze_backbone, --unlabeled needs --epochs 0.")
        super().__init__(config, inputs, runtime)
        self.ema = config.ema or _USUAL_EMA
        self.closing_images += 2 * self.inheritance.aside.count if self.inheritance else 0
        self._guessers = LruCache(self.predictor, 1)

    def new_samplers(self) -> list[Sampler]:
        pool = self.open_unlabelled(str(self.config.unlabeled))
        if self.init and not self.folds:
            pool = self.less_those_set_aside(pool, [self.init], list(self.train.label_counts.classes))
        return self.mixed_samplers(self.train, pool)

    def new_objective(self, model: Model, label_loss: LabelLoss) -> PseudoLabelled:
        require(not model.spec.multi_label, ONE_LABEL_ONLY)
        return self.with_norms_frozen(PseudoLabelled(model, label_loss))

    def prepare(self, batch: Batch, state: TrainState) -> Batch:
        first = max(0, self.samplers[0].rows - batch.first_row)  # of the unlabelled rows
        if first < len(batch):
            guesser = self._guessers[state.network]
            guesses = self.objective.pseudo_labels(guesser.quick_logits(guesser.normaliser(batch.images[first:])))
            batch = replace(batch, targets=torch.cat([batch.targets[:first].float(), guesses]))
        return self.augmenter(batch)

    def end_step(self) -> None:
        self.objective.end_step()

    def inherit_score(self) -> None:
        if self.init and self.inheritance:
            spec, student = self.objective.spec, self.predictor(self.objective.network)
            start = Teacher(self.init, spec.classes, spec.preprocessing, self.runtime)
            # It should outgrow its start, whose scores are thus nothing to calibrate on.
            start_logits = start.logits_of(self.inheritance.aside)
            self.inherited_results = self.inheritance.results(student, start_logits, calibrate=False)

    def summary(self) -> dict[str, str]:
        rows = [sampler.rows for sampler in self.samplers]
        return super().summary() | {"guesses": f"for {rows[1]} of each {sum(rows)} images, by an average of {self.ema}"}
