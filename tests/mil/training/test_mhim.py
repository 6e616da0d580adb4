import math

import pytest
import torch
from torch import nn

from tests.made_bags import BRIEF, background, context_of, fit_first, lesion_cohort, settings, store_of, untrained
from wsipipe.mil.config import resolve
from wsipipe.mil.training import mhim, sampled
from wsipipe.mil.training.masking import share_of, surviving_rows, vote
from wsipipe.mil.training.mhim import StudentTrainer, consistency_loss
from wsipipe.mil.training.optimiser import follow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def survivors(size, progress=0.0, **changes):
    """Patch i has salience i."""
    return surviving_rows(torch.arange(float(size))[None, :, None], resolve("mhim", "paper", changes).mhim, progress)[
        0
    ].tolist()


def student_trainer(bags, **changes):
    hp = settings("mhim", "paper", **changes)
    return StudentTrainer(untrained(hp, 2), untrained(hp, 2), context_of(bags), hp.training, hp.mhim)


@pytest.mark.parametrize(("count", "share", "expected"), [(100, 0.07, 7), (100, 0.071, 8), (10, 1e-4, 1), (10, 0, 0)])
def test_a_share_is_rounded_up(count, share, expected):
    assert share_of(count, share) == expected


def test_ham_removes_exactly_the_most_attended():
    assert survivors(20, masks="ham", mask_high=0.1, mask_high_share=1) == list(range(18))


def test_l_ham_removes_both_ends():
    assert survivors(20, masks="l-ham", mask_high=0.1, mask_high_share=1, mask_low=0.25) == list(range(5, 18))


def test_the_high_mask_is_a_random_half_of_twice_as_many():
    masked = [set(range(20)) - set(survivors(20, masks="ham", mask_high=0.1)) for _ in range(30)]
    assert {len(rows) for rows in masked} == {2}
    assert set().union(*masked) == {16, 17, 18, 19}


def test_a_pool_larger_than_the_bag_is_the_whole_bag():
    assert len(survivors(20, masks="ham", mask_high=0.6)) == 8


@pytest.mark.parametrize(
    ("progress", "decays", "kept"), [(0, True, 80), (0.5, True, 90), (1, True, 100), (1, False, 80)]
)
def test_the_high_mask_decays(progress, decays, kept):
    assert len(survivors(100, progress, masks="ham", mask_high=0.2, mask_high_decay=decays)) == kept


@pytest.mark.parametrize(
    ("size", "changes", "least", "most"),
    [
        (15_702, {"masks": "r-ham", "mask_high": 0}, 7851, 7851),
        (15_702, {"masks": "r-ham"}, 7693, 7851),
        (15_702, {"masks": "l-ham", "mask_low": 0.8, "mask_high": 0.03}, 2668, 2668),
        (4911, {"masks": "lr-ham", "mask_random": 0.7, "mask_high": 0.02, "mask_high_share": 1}, 1100, 1200),
    ],
)
def test_counts_at_the_published_settings(size, changes, least, most):
    rows = survivors(size, **changes)
    assert least <= len(rows) <= most
    assert rows == sorted(set(rows))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_one_patch_always_survives(size):
    assert len(survivors(size, masks="lr-ham", mask_high=0.9, mask_low=0.9, mask_random=0.9)) == 1


def test_the_vote_counts_nominations_not_scores():
    # The heads nominate {0, 1}, {1, 2} and {1, 2}. Patch 0 has the highest mean and one vote.
    salience = torch.tensor([[100.0, 0, 0], [5, 5, 4], [0, 4, 5], [1, 1, 1]])
    assert sorted(vote(salience[None], 2)[0].tolist()) == [1, 2]


def test_consistency_loss():
    # The teacher's softmax at temperature 0.1 is (3/4, 1/4), and the student's is (1/5, 4/5).
    teacher, student = torch.tensor([[0.1 * math.log(3), 0]]), torch.tensor([[0, math.log(4)]])
    assert consistency_loss(student, teacher, 0.1) == pytest.approx(-0.75 * math.log(0.2) - 0.25 * math.log(0.8))


def test_the_teacher_is_a_moving_average():
    teacher, student = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    nn.init.constant_(teacher.weight, 1), nn.init.constant_(student.weight, 11)
    follow(teacher, student, 0.9)
    follow(teacher, student, 0.9)
    assert (teacher.weight.item(), student.weight.item()) == pytest.approx((2.9, 11))


def test_the_student_inherits_only_the_projection(monkeypatch):
    monkeypatch.setattr(mhim.StudentTrainer, "run", lambda trainer, stage: trainer)
    hp = settings("mhim", "paper", **BRIEF)
    trainer = mhim.train_in_two_stages(untrained(hp, 2), context_of(background([5] * 4)), hp.training, hp.mhim)
    fresh, student, teacher = (model.state_dict() for model in (untrained(hp, 2), trainer.network, trainer.teacher))
    for name, source in (("projection.0.weight", teacher), ("aggregator.head.weight", fresh)):
        assert not torch.equal(teacher[name], fresh[name])
        assert torch.equal(student[name], source[name])


def test_momentum_follows_its_schedule():
    trainer = student_trainer(background([4] * 10), epochs=10, ema_momentum=0.9, ema_schedule=True)
    trainer.steps_done = 50
    assert trainer.momentum == pytest.approx(0.95)


def test_each_bag_of_a_batch_is_masked_by_its_own_ranking():
    options = resolve("mhim", overrides={"mask_high": 0.25, "mask_high_share": 1}).mhim
    salience = torch.tensor([[0.0, 9, 1, 2], [9, 0, 1, 2]])[..., None]
    assert surviving_rows(salience, options, 0).tolist() == [[0, 2, 3], [1, 2, 3]]


def test_the_default_teacher_learns_to_rank_and_hides_patches_from_the_student(monkeypatch):
    seen = []

    def watched(salience, options, progress):
        rows = surviving_rows(salience, options, progress)
        seen.append((salience.std().item(), salience.shape[1] - rows.shape[1]))
        return rows

    monkeypatch.setattr(sampled, "surviving_rows", watched)
    bags, labels = lesion_cohort(60, 12)
    fit_first(store_of(bags), labels, 60, settings("mhim", detectors=False, learning_rate=0.01))
    spreads, hidden_counts = zip(*seen, strict=True)
    assert set(hidden_counts) == {1}
    assert spreads[-1] > 3 * spreads[0]
