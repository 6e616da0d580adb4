"""`load_encoder`: from patches in memory to the features that `extract` would give."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike

from wsipipe.encoders.backbone import Backbone
from wsipipe.encoders.catalog import encoder_recipe
from wsipipe.encoders.engine import Engine
from wsipipe.encoders.loading import load_backbone
from wsipipe.encoders.pipeline import Pipeline
from wsipipe.encoders.storage import RESCALE, float16_problem, peak_of
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.recipes import Precision
from wsipipe.resources import cpu_allowance
from wsipipe.settings import Config, EncoderModule, ExtractSettings, PathLike
from wsipipe.steps.context import existing
from wsipipe.steps.devices import find_devices
from wsipipe.steps.features.own_backbone import load_own


class Encoder:
    """A frozen backbone with its resizing, normalisation and pooling. The first call tunes it."""

    def __init__(self, backbone: Backbone, settings: ExtractSettings) -> None:
        self.name, self._backbone = backbone.name, backbone
        self._threads = settings.threads or cpu_allowance()
        devices = find_devices(settings.gpu)
        self._engines = [Engine(backbone, device, settings.precision, settings.batch_size) for device in devices]

    def __repr__(self) -> str:
        return f"Encoder({self.name!r}: {self.width:,} features a patch, on {self._engines[0].device.type})"

    @cached_property
    def width(self) -> int:
        """The number of features of a patch."""
        return self._backbone.plain_features([np.zeros((1, 1, 3), np.uint8)]).shape[1]

    def __call__(self, patches: ArrayLike) -> np.ndarray:
        """uint8 RGB patches [N, H, W, 3] to float16 features [N, width]."""
        pixels = np.asarray(patches)
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
            raise UsageError(
                f"An encoder takes uint8 RGB patches [N, H, W, 3], not {pixels.dtype} {list(pixels.shape)}. "
                "It resizes and normalises them itself."
            )
        if not len(pixels):
            return np.empty((0, self.width), np.float16)
        pipeline: Pipeline[None] = Pipeline(self._engines, self._threads, len(pixels), compile_model=False)
        ((_, features),) = pipeline.encode([(None, pixels)])
        if problem := float16_problem(peak_of(features)):
            raise WsipipeError(f"{self.name} gives {problem}. {RESCALE}")
        return features.astype(np.float16)


def load_encoder(
    encoder: str | EncoderModule | None = None,
    *,
    weights: PathLike | None = None,
    precision: Precision | None = None,
    gpu: bool | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
    config: PathLike | None = None,
) -> Encoder:
    """Load an encoder, downloading its weights if need be. The arguments and their defaults are those of `extract`."""
    is_named = isinstance(encoder, str | None)
    given = {"encoder": encoder if is_named else None, "weights": weights, "precision": precision}
    machine = {"gpu": gpu, "batch_size": batch_size, "threads": threads}
    settings = Config(config).settings(ExtractSettings, given | machine)
    weights_file = existing(settings.weights, "weights") if settings.weights else None
    with torch.random.fork_rng([]):  # building the network would move the caller's random numbers
        if not is_named:
            return Encoder(load_own(encoder, weights_file).backbone, settings)
        return Encoder(load_backbone(encoder_recipe(settings.encoder), weights_file), settings)
