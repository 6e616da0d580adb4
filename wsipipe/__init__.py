"""From whole-slide images and a label sheet to a trained classifier and attention heatmaps.

There is one function for each command. They log to the "wsipipe" logger and raise WsipipeError; they never print
or exit. Each is imported on first use, so that importing wsipipe does not import torch.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wsipipe.errors import SlideError, UsageError, WsipipeError
    from wsipipe.slides.slide import open_slide
    from wsipipe.stages.demo import demo
    from wsipipe.stages.extract import extract
    from wsipipe.stages.heatmap import heatmap
    from wsipipe.stages.import_features import import_features
    from wsipipe.stages.list_encoders import list_encoders
    from wsipipe.stages.model import load_model
    from wsipipe.stages.predict import predict
    from wsipipe.stages.run import run
    from wsipipe.stages.status import status
    from wsipipe.stages.tile import tile
    from wsipipe.stages.train import train
    from wsipipe.stages.view import view
    from wsipipe.workspace.batch import Outcome
    from wsipipe.workspace.layout import Workspace

__all__ = [
    "Outcome", "SlideError", "UsageError", "Workspace", "WsipipeError", "demo", "extract", "heatmap",
    "import_features", "list_encoders", "load_model", "open_slide", "predict", "run", "status", "tile", "train", "view",
]  # fmt: skip

# Every other name is the function of the stage that has its name.
_MODULES = {
    **dict.fromkeys(("SlideError", "UsageError", "WsipipeError"), "errors"),
    "Outcome": "workspace.batch",
    "Workspace": "workspace.layout",
    "load_model": "stages.model",
    "open_slide": "slides.slide",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'wsipipe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"wsipipe.{_MODULES.get(name, f'stages.{name}')}"), name)
