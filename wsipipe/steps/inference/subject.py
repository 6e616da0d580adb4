"""A slide on its way through a model."""

from dataclasses import dataclass, field

from wsipipe.results import LabelledBag, Value
from wsipipe.workspace.features import FeatureFile
from wsipipe.workspace.freshness import KnownSlide
from wsipipe.workspace.predictions import Prediction


@dataclass
class Subject:
    """A slide to score."""

    # The id of its file. `slide_id` differs from it where the workspace has another slide of that id.
    name: str
    slide_id: str
    fingerprint: str
    slide: KnownSlide | None = None
    file: FeatureFile | None = None
    # What `predict` last stored under this id
    earlier: Prediction | None = None
    labelled: LabelledBag | None = None
    # None unless the model has covariates and this slide's are known
    covariates: dict[str, Value] | None = None
    # For a model that pools patients: every slide of this one's patient, itself included
    pool: list["Subject"] = field(default_factory=list, repr=False, compare=False)

    @property
    def members(self) -> list["Subject"]:
        """The slides that are scored as one bag."""
        return [member for member in self.pool or [self] if member.file]

    @property
    def files(self) -> list[FeatureFile]:
        """The features of `members`."""
        return [member.file for member in self.members if member.file]
