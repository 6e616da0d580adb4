"""Makes sure that slides have fresh features under a recipe. Every command that needs them comes here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from wsipipe.encoders.config_files import config_part, weights_part
from wsipipe.errors import WsipipeError
from wsipipe.recipes import FeatureRecipe, same_weights
from wsipipe.steps.features.encoder_config import made_with_config
from wsipipe.steps.features.own_backbone import OwnBackbone
from wsipipe.steps.features.reuse import set_aside_other_regions, store_if_known
from wsipipe.steps.patches.tiler import TiledSlide, Tiler
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.features import FeatureSet
from wsipipe.workspace.freshness import KnownSlide
from wsipipe.workspace.hashes import encoder_files_hash
from wsipipe.workspace.headers import FeatureHeader
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.result_folder import ResultFolder

if TYPE_CHECKING:
    from wsipipe.encoders.backbone import Backbone


@dataclass(frozen=True)
class Extractor:
    """A recipe, with the weights and the hardware to carry it out."""

    workspace: Workspace
    recipe: FeatureRecipe
    weights: Path | None
    gpu: bool
    threads: int
    batch_size: int | None = None
    compile_model: bool | None = None
    # The weights that a model was trained with
    required_digest: str | None = None
    own: OwnBackbone | None = None

    @property
    def features(self) -> ResultFolder[FeatureHeader]:
        """The recipe's folder."""
        return ResultFolder(self.workspace.folder(self.recipe), FeatureHeader)

    def extract(self, slides: Sequence[KnownSlide], outcome: Outcome) -> str | None:
        """Tile and encode what is not fresh. Return a sentence on the rate, if anything was encoded."""
        self.workspace.declare(self.recipe, "derived")
        features, stale, digests = self.features, [], set()
        for slide in slides:
            if header := features.fresh(slide.record):
                outcome.reused.append(slide.slide_id)
                digests.add(header.weights_digest)
            else:
                stale.append(slide)
        self.require_same_weights(digests)
        tiling = Outcome(self.workspace.folder(self.recipe.tiling), failed=outcome.failed)
        tiler = Tiler(self.workspace, self.recipe.tiling, self.threads)
        tiled = tiler.tile(stale, tiling)
        feature_set = FeatureSet(self.workspace, self.recipe)
        sources = set_aside_other_regions(feature_set, tiled)
        digests |= {file.header.weights_digest for files in sources.values() for file in files}
        self.require_same_weights(digests)

        def take_from_sources(one: TiledSlide) -> bool:
            coords = read_arrays(tiler.grids.path(one.slide_id), "coords")["coords"]
            return store_if_known(feature_set, one.slide.record, coords, sources[one.slide_id])

        with_sources = [one for one in tiled if one.slide_id in sources]
        tried = for_each_slide("Cropping", with_sources, take_from_sources, outcome, self.threads)
        cropped = {one.slide_id for one, is_stored in tried if is_stored}
        outcome.done += sorted(cropped)
        tiled = [one for one in tiled if one.slide_id not in cropped and one.slide_id not in outcome.failed]
        if not tiled:
            return None
        if (encoder := self.recipe.encoder).probe and not self.own:
            raise WsipipeError(
                f"These features come from your own {encoder.name}, and a workspace holds no code. "
                "Call this from Python, with that module as encoder=."
            )
        if self.recipe.weights_file and not (self.weights or self.own):
            raise WsipipeError("The model's encoder was loaded from a file. Give the same file with --weights.")

        # Only now is torch needed, so that a run with nothing to do is quick.
        from wsipipe.encoders.loading import load_backbone
        from wsipipe.steps.devices import find_devices, torch_threads
        from wsipipe.steps.features.stream import Encoding, Hardware

        hardware = Hardware(find_devices(self.gpu), self.threads, self.batch_size, self.compile_model)
        with torch_threads(self.threads):
            backbone = self.own.backbone if self.own else load_backbone(encoder, self.weights)
            self._require_same_encoder(backbone, digests, f"The weights of {backbone.name}")
            return Encoding(self.recipe, backbone, hardware, tiling.path, features.folder, sources).run(tiled, outcome)

    def require_fitting_weights(self) -> None:
        """Refuse a file of weights that is not the model's, even where every slide already has its features."""
        encoder, known = self.recipe.encoder, self.recipe.weights_file
        if not self.weights or encoder.probe:
            return
        if not (known and encoder_files_hash(self.workspace, encoder, self.weights).startswith(known)):
            from wsipipe.encoders.loading import load_backbone

            self._require_same_encoder(load_backbone(encoder, self.weights), set(), f"The weights in {self.weights}")

    def _require_same_encoder(self, backbone: "Backbone", digests: set[str | None], subject: str) -> None:
        """Its weights and its config files must be those of the model and of the stored features."""
        self.require_same_weights({weights_part(backbone.weights_digest), *digests}, subject)
        if not (config := config_part(backbone.weights_digest)):
            return
        others = set(map(config_part, (self.required_digest, *digests))) - {"", config}
        if others or made_with_config(self.workspace, self.recipe, config, lambda: backbone) is False:
            raise WsipipeError(
                f"The config.json or preprocessor_config.json of {self.weights or backbone.name} differs from the one "
                f"that {'the model' if self.required_digest else self.features.folder} was made with. Give --weights "
                "with the earlier files beside it, or extract and train again in a new --workspace."
            )

    def require_same_weights(self, digests: set[str | None], subject: str = "") -> None:
        """Refuse to mix two sets of weights, or to use others than the model's. `subject` starts the error."""
        if self.required_digest and not same_weights([self.required_digest, *digests]):
            subject = subject or f"The features in {self.features.folder}"
            raise WsipipeError(
                f"{subject} do not match the model: weights_digest differs from {self.required_digest}. "
                "Give the weights that it was trained with by --weights; if those are they, use a new --workspace."
            )
        if not same_weights(digests):
            raise WsipipeError(
                f"{self.features.folder} would mix two sets of encoder weights: weights_digest differs. "
                "Restore the earlier weights, or delete that folder to extract everything again."
            )
