"""Masked hard instance mining (Tang et al., 2023): a teacher hides the easiest patches from a student."""

import copy

import torch
from torch import Tensor, nn

from wsipipe.mil.batch import BagTensors, collate
from wsipipe.mil.memory import STEP_PATCHES
from wsipipe.mil.networks.network import Network
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.loop import Trainer, cosine
from wsipipe.mil.training.masking import surviving_rows

_TEACHER_TIME_CONSTANTS = 5  # what a momentum of 0.9999 comes to in the paper's 200 epochs of 266 bags


def consistency_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Cross-entropy over the feature dimensions of two bag embeddings, the teacher's sharpened."""
    return -((teacher.float() / temperature).softmax(-1) * student.float().log_softmax(-1)).sum(-1).mean()


@torch.no_grad()
def follow(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    """Move the teacher's weights towards the student's."""
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        slow.lerp_(fast, 1 - momentum)


class StudentTrainer(Trainer):
    """Trains on the patches that the teacher's masks leave."""

    def __init__(self, student: Network, teacher: Network, context: FitContext) -> None:
        super().__init__(student, context)
        self.teacher = teacher.train()  # its dropout stays on, as in the authors' code
        self.teacher.conditioner.eval()  # but masks should follow the patches, not the noise added to them
        self._salience: dict[int, Tensor] = {}
        self._embeddings: dict[int, Tensor] = {}
        self.steps_done, self.steps = 0, context.epochs * context.steps_per_epoch

    @property
    def decay(self) -> float:
        """Falls from 1 to 0 over the run."""
        return cosine(self.steps_done / self.steps)

    @property
    def momentum(self) -> float:
        """The share of its weights that the teacher keeps in this step."""
        start = self.hp.ema_momentum
        if start is None:
            start = max(0, 1 - _TEACHER_TIME_CONSTANTS / self.steps)
        return 1 - (1 - start) * (self.decay if self.hp.ema_schedule else 1)

    def loss(self, bags: list[int]) -> Tensor:
        """The loss on masked bags, plus the disagreement with the teacher's embedding."""
        if (self.steps_done // self.context.steps_per_epoch) % self.hp.teacher_every == 0:
            self._consult_teacher(bags)
        loss, pooled = self.supervise(collate([self.hard_bag(bag) for bag in bags]), bags)
        embeddings = torch.stack([self._embeddings[bag] for bag in bags])
        consistency = consistency_loss(pooled.embedding, embeddings, self.hp.teacher_temperature)
        return loss + self.hp.consistency_weight * consistency

    def step(self, bags: list[int]) -> Tensor:
        """Update the student, and then the teacher."""
        loss = super().step(bags)
        follow(self.teacher, self.network, self.momentum)
        self.steps_done += 1
        return loss

    @torch.no_grad()
    def _consult_teacher(self, bags: list[int]) -> None:
        """Note the teacher's view of the whole bags. It changes slowly, so it can serve for several epochs."""
        sizes = self.context.store.sizes
        small = len(bags) * max(sizes[bag] for bag in bags) <= STEP_PATCHES
        for group in [bags] if small else [[bag] for bag in bags]:
            batch = collate([self.context.whole_bag(bag) for bag in group])
            with self.autocast(batch):
                pooled = self.teacher(batch)
            salience = pooled.attention if pooled.salience is None else pooled.salience
            for bag, scores, embedding in zip(group, salience, pooled.embedding, strict=True):
                self._salience[bag], self._embeddings[bag] = scores[: sizes[bag]].clone(), embedding

    def hard_bag(self, bag: int) -> BagTensors:
        """Mask first and sample what is left, or sampling would bring back the patches that the mask hides."""
        return self.context.sampled_bag(bag, among=surviving_rows(self._salience[bag], self.hp, self.decay))


def train_mhim(network: Network, context: FitContext) -> Network:
    """Train the teacher without masks, then a student that inherits only its projection."""
    teacher = Trainer(copy.deepcopy(network), context).run("teacher")
    network.projection.load_state_dict(teacher.projection.state_dict())
    return StudentTrainer(network, teacher, context).run("student")
