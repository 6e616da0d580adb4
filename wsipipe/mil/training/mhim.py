"""Masked hard instance mining as published (Tang et al., 2023): a teacher hides the easiest patches from a student."""

import copy

import torch
from torch import Tensor

from wsipipe.mil.batch import BagTensors, collate
from wsipipe.mil.networks.network import Network
from wsipipe.mil.options import TwoStageMhimOptions, WholeBagOptions
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.masking import surviving_rows
from wsipipe.mil.training.optimiser import cosine, follow
from wsipipe.mil.training.whole_bags import WholeBagTrainer


def consistency_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Cross-entropy over the feature dimensions of two bag embeddings, the teacher's sharpened."""
    return -((teacher.float() / temperature).softmax(-1) * student.float().log_softmax(-1)).sum(-1).mean()


class StudentTrainer(WholeBagTrainer):
    """Trains on the patches that the teacher's masks leave."""

    def __init__(
        self,
        student: Network,
        teacher: Network,
        context: FitContext,
        options: WholeBagOptions,
        mhim: TwoStageMhimOptions,
    ) -> None:
        super().__init__(student, context, options)
        self.teacher, self.mhim = teacher.train(), mhim  # its dropout stays on, as in the authors' code
        self.steps_done = 0

    @property
    def progress(self) -> float:
        """Rises from 0 to 1 over the run."""
        return self.steps_done / (self.epochs * self.steps_per_epoch)

    @property
    def momentum(self) -> float:
        """The share of its weights that the teacher keeps in this step."""
        return 1 - (1 - self.mhim.ema_momentum) * (cosine(self.progress) if self.mhim.ema_schedule else 1)

    @torch.no_grad()
    def _consult_teacher(self, bag: int) -> tuple[BagTensors, Tensor]:
        """What the masks leave of a bag, and the teacher's embedding of all of it."""
        seen = self.sampled(bag)
        batch = collate([seen])
        with self.autocast(batch):
            taught = self.teacher(batch)
        (rows,) = surviving_rows(taught.masking_scores, self.mhim, self.progress)
        return BagTensors(seen.patches[rows], seen.bias[rows]), taught.embedding[0]

    def loss(self, bags: list[int]) -> Tensor:
        """The loss on masked bags, plus the disagreement with the teacher's embedding."""
        masked, embeddings = zip(*map(self._consult_teacher, bags), strict=True)
        loss, pooled = self.supervise(collate(masked), bags)
        consistency = consistency_loss(pooled.embedding, torch.stack(embeddings), self.mhim.teacher_temperature)
        return loss + self.mhim.consistency_weight * consistency

    def step(self, bags: list[int]) -> Tensor:
        """Update the student, and then the teacher."""
        loss = super().step(bags)
        follow(self.teacher, self.network, self.momentum)
        self.steps_done += 1
        return loss


def train_in_two_stages(
    network: Network, context: FitContext, options: WholeBagOptions, mhim: TwoStageMhimOptions
) -> Network:
    """Train the teacher without masks, then a student that inherits only its projection."""
    teacher = WholeBagTrainer(copy.deepcopy(network), context, options).run("teacher")
    network.projection.load_state_dict(teacher.projection.state_dict())
    return StudentTrainer(network, teacher, context, options, mhim).run("student")
