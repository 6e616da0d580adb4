"""Masked hard instance mining (Tang et al., 2023): a teacher hides the easiest tiles from a student."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from wsipipe.mil.batch import Bag, collate
from wsipipe.mil.fold import Fold
from wsipipe.mil.loop import Trainer, cosine
from wsipipe.mil.masking import surviving_rows
from wsipipe.mil.network import Network
from wsipipe.mil.sampling import draw

_TEACHER_TIME_CONSTANTS = 5  # what a momentum of 0.9999 comes to in the paper's 200 epochs of 266 bags
_TEACHER_BATCH_TILES = 4096


def consistency_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Cross-entropy over the feature dimensions of two bag embeddings, the teacher's sharpened."""
    return -((teacher.float() / temperature).softmax(-1) * student.float().log_softmax(-1)).sum(-1).mean()


@torch.no_grad()
def follow(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        slow.lerp_(fast, 1 - momentum)


class StudentTrainer(Trainer):
    def __init__(self, student: Network, teacher: Network, fold: Fold) -> None:
        super().__init__(student, fold)
        self.teacher = teacher.train()  # its dropout stays on, as in the authors' code
        self.steps_done, self.steps = 0, fold.epochs * fold.steps_per_epoch

    @property
    def decay(self) -> float:
        return cosine(self.steps_done / self.steps)

    @property
    def momentum(self) -> float:
        start = self.hp.ema_momentum
        if start is None:
            start = max(0, 1 - _TEACHER_TIME_CONSTANTS / self.steps)
        return 1 - (1 - start) * (self.decay if self.hp.ema_schedule else 1)

    def loss(self, bags: list[int]) -> Tensor:
        hard_bags, embeddings = zip(*self.mine(bags), strict=True)
        loss, pooled = self.supervise(collate(hard_bags), bags)
        consistency = consistency_loss(pooled.embedding, torch.stack(embeddings), self.hp.teacher_temperature)
        return loss + self.hp.consistency_weight * consistency

    def step(self, bags: list[int]) -> Tensor:
        loss = super().step(bags)
        follow(self.teacher, self.network, self.momentum)
        self.steps_done += 1
        return loss

    @torch.no_grad()
    def mine(self, bags: list[int]) -> Iterator[tuple[Bag, Tensor]]:
        """Yield what the student sees of each bag, and the teacher's embedding of all of it."""
        small = len(bags) * max(self.fold.store.sizes[bag] for bag in bags) <= _TEACHER_BATCH_TILES
        for group in [bags] if small else [[bag] for bag in bags]:
            whole = [self.fold.whole_bag(bag) for bag in group]
            batch = collate(whole)
            with self.autocast(batch):
                pooled = self.teacher(batch)
            salience = pooled.attention if pooled.salience is None else pooled.salience
            for bag, scores, embedding in zip(whole, salience, pooled.embedding, strict=True):
                yield self._mask_then_sample(bag, scores[: len(bag.bias)]), embedding

    def _mask_then_sample(self, bag: Bag, salience: Tensor) -> Bag:
        """In this order, or sampling would bring back the tiles that the mask is there to hide."""
        rows = surviving_rows(salience, self.hp, self.decay)
        bias = bag.bias[rows]
        if self.fold.needs_sampling(len(rows)):
            drawn, log_weights = draw(bias[:, None], self.hp.sampled_tiles)
            rows, bias = rows[drawn], bias[drawn] + log_weights
        return Bag(bag.features.index_select(0, rows), bias, bag.offset)


def train_mhim(network: Network, fold: Fold) -> Network:
    """Train the teacher without masks, then a student that inherits only its projection."""
    teacher = Trainer(copy.deepcopy(network), fold).run("teacher")
    network.projection.load_state_dict(teacher.projection.state_dict())
    return StudentTrainer(network, teacher, fold).run("student")
