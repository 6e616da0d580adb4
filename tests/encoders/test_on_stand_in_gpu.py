"""How an encoder copes with overflow and scarce memory on a GPU, and which threads and waits it uses."""

import gc
import threading

import numpy as np
import pytest
import torch
from torch import nn

import wsipipe
from tests.stand_in_gpu import stand_in_gpus

GPU = torch.device("cuda:0")
BRIGHT, BATCH_SIZE = 255, 16


class Overflowing(nn.Module):
    """Gives the mean colour, by way of a value that float16 cannot hold where a patch is bright."""

    def __init__(self):
        super().__init__()
        self.grow = nn.Linear(3, 3, bias=False)
        self.grow.weight.data = 400 * torch.eye(3)

    def forward(self, images):
        CALLS.append((images.device.type, len(images), torch.is_autocast_enabled("cpu")))
        return self.grow(self.grow(images.mean((2, 3)))) / 400**2


CALLS = []


@pytest.fixture
def gpus(monkeypatch):
    with stand_in_gpus(monkeypatch) as stand_in:
        yield stand_in


@pytest.fixture
def encoder(gpus):
    own = wsipipe.CustomEncoder(Overflowing(), input_px=8, mean=(0, 0, 0), std=(1, 1, 1))
    return wsipipe.load_encoder(own, gpu=True, batch_size=BATCH_SIZE)


def check(encoder, count, bright=()):
    """Encode dark patches with these bright ones among them, and return the precision that it ends in."""
    colours = np.random.default_rng(0).integers(10, 90, (count, 1, 1, 3), np.uint8)
    colours[list(bright)] = BRIGHT
    CALLS.clear()
    np.testing.assert_allclose(encoder(np.tile(colours, (1, 12, 12, 1))), colours[:, 0, 0] / 255, rtol=0.02)
    return encoder._engines[0].setting


def test_tuning_sees_an_overflow_in_any_row(encoder, caplog):
    assert check(encoder, BATCH_SIZE, bright=[BATCH_SIZE - 1]) == "bfloat16"
    assert "cannot run as float16 (it overflows)" in caplog.text


def test_a_rare_overflow_is_redone_on_the_gpu_and_reported(encoder, gpus, caplog):
    check(encoder, 1)
    gc.collect()
    held_bytes = gpus.bytes_on(GPU)
    assert check(encoder, 40, bright=[20, 22]) == "float16"
    assert [call for call in CALLS if not call[2]] == [("cuda", 1, False)] * 2
    assert "2 of a batch's patches overflowed" in caplog.text
    gc.collect()
    assert gpus.bytes_on(GPU) == held_bytes


def test_overflow_that_recurs_steps_down_within_the_run(encoder, caplog):
    assert check(encoder, 30 * BATCH_SIZE, bright=range(BATCH_SIZE, 30 * BATCH_SIZE, BATCH_SIZE)) == "bfloat16"
    assert 3 <= CALLS.count(("cuda", 1, False)) <= 10  # those that were already under way
    assert "keeps overflowing as float16" in caplog.text


def test_without_room_for_float32_the_cpu_redoes_the_patch_and_says_so(encoder, monkeypatch, caplog):
    def forward(module, images, run=Overflowing.forward):
        if images.is_cuda and module.grow.weight.dtype == torch.float32:
            raise torch.OutOfMemoryError
        return run(module, images)

    monkeypatch.setattr(Overflowing, "forward", forward)
    assert check(encoder, 40, bright=[20]) == "float16"
    assert "no room for the float32 weights" in caplog.text


@pytest.mark.parametrize("is_tuned", [False, True])
def test_halving_the_batch_halves_the_upload_and_the_resize(encoder, gpus, monkeypatch, is_tuned):
    def resize(images, *arguments, run=nn.functional.interpolate, **options):
        if images.is_cuda and len(images) > 5:
            raise torch.OutOfMemoryError
        return run(images, *arguments, **options)

    if is_tuned:
        check(encoder, 1)
    monkeypatch.setattr(nn.functional, "interpolate", resize)
    assert check(encoder, BATCH_SIZE) == "float16"
    assert [shape[0] for shape in gpus.uploads[-4:]] == [4] * 4


def test_one_thread_runs_the_network_in_every_call_and_no_wait_spins(encoder, gpus):
    check(encoder, 1)
    while_tuning = gpus.spinning_copies
    check(encoder, 8 * BATCH_SIZE)
    assert len(gpus.threads[GPU]) == 1 and gpus.spinning_copies == while_tuning


def test_an_encoder_that_is_dropped_frees_its_gpu_and_its_thread(gpus):
    encoder = wsipipe.load_encoder(wsipipe.CustomEncoder(Overflowing(), input_px=8), gpu=True, batch_size=2)
    encoder(np.zeros((1, 8, 8, 3), np.uint8))
    del encoder
    gc.collect()
    (thread,) = gpus.threads[GPU]
    thread.join(30)
    assert gpus.bytes_on(GPU) == 0 and thread not in threading.enumerate()
