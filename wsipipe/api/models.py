"""`load_model`."""

from wsipipe.settings import AggregatorClass, PathLike
from wsipipe.steps.context import open_workspace
from wsipipe.steps.inference.model import Model, find_model


def load_model(
    model: PathLike | None = None,
    *,
    workspace: PathLike | None = None,
    config: PathLike | None = None,
    gpu: bool = False,
    aggregator: AggregatorClass | None = None,
) -> Model:
    """Open a model by its name in the workspace or by its folder, or else the only one.

    One that was trained with your own `aggregator` needs that class again to score, though not for its tables.
    """
    space, loaded = open_workspace(workspace, config)
    return find_model(space, loaded, model, gpu=gpu, aggregator=aggregator)
