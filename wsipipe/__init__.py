"""From whole-slide images and a label sheet to a trained classifier and attention heatmaps.

There is one function for each command, and `load_model`, `open_features`, `open_slide` and `load_encoder` give their
data. They log to the "wsipipe" logger and raise WsipipeError; they never print or exit. Each is imported on first use,
so that importing wsipipe does not import torch.
"""

import importlib
import logging
from typing import TYPE_CHECKING

from wsipipe.version import VERSION

__version__ = VERSION

_NAMES_BY_MODULE = {
    "api.dataset": ["BagDataset"],
    "api.encoder": ["Encoder", "load_encoder"],
    "api.features": ["Bag", "Bags", "open_features"],
    "api.models": ["load_model"],
    "commands.compare": ["compare"],
    "commands.explain": ["explain"],
    "commands.export": ["export"],
    "commands.demo": ["demo"],
    "commands.extract": ["extract"],
    "commands.heatmap": ["heatmap"],
    "commands.import_features": ["import_features"],
    "commands.list_encoders": ["list_encoders"],
    "commands.predict": ["predict"],
    "commands.remove": ["remove"],
    "commands.run": ["run"],
    "commands.status": ["status"],
    "commands.tile": ["tile"],
    "commands.train": ["train"],
    "commands.view": ["view"],
    "encoders.custom": ["CustomEncoder"],
    "errors": ["SlideError", "UsageError", "WsipipeError"],
    "results": ["Maps", "Score"],
    "slides.slide": ["Slide", "open_slide"],
    "steps.inference.model": ["Model"],
    "workspace.layout": ["Workspace"],
    "workspace.outcome": ["Outcome"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

logging.getLogger(__name__).addHandler(logging.NullHandler())

if TYPE_CHECKING:
    from wsipipe.api.dataset import BagDataset as BagDataset
    from wsipipe.api.encoder import Encoder as Encoder
    from wsipipe.api.encoder import load_encoder as load_encoder
    from wsipipe.api.features import Bag as Bag
    from wsipipe.api.features import Bags as Bags
    from wsipipe.api.features import open_features as open_features
    from wsipipe.api.models import load_model as load_model
    from wsipipe.commands.compare import compare as compare
    from wsipipe.commands.demo import demo as demo
    from wsipipe.commands.explain import explain as explain
    from wsipipe.commands.export import export as export
    from wsipipe.commands.extract import extract as extract
    from wsipipe.commands.heatmap import heatmap as heatmap
    from wsipipe.commands.import_features import import_features as import_features
    from wsipipe.commands.list_encoders import list_encoders as list_encoders
    from wsipipe.commands.predict import predict as predict
    from wsipipe.commands.remove import remove as remove
    from wsipipe.commands.run import run as run
    from wsipipe.commands.status import status as status
    from wsipipe.commands.tile import tile as tile
    from wsipipe.commands.train import train as train
    from wsipipe.commands.view import view as view
    from wsipipe.encoders.custom import CustomEncoder as CustomEncoder
    from wsipipe.errors import SlideError as SlideError
    from wsipipe.errors import UsageError as UsageError
    from wsipipe.errors import WsipipeError as WsipipeError
    from wsipipe.results import Maps as Maps
    from wsipipe.results import Score as Score
    from wsipipe.slides.slide import Slide as Slide
    from wsipipe.slides.slide import open_slide as open_slide
    from wsipipe.steps.inference.model import Model as Model
    from wsipipe.workspace.layout import Workspace as Workspace
    from wsipipe.workspace.outcome import Outcome as Outcome
else:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'wsipipe' has no attribute {name!r}")
        return getattr(importlib.import_module(f"wsipipe.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
