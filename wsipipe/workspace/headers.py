"""What the files of patch grids and of features say about themselves."""

from msgspec import UNSET, UnsetType

from wsipipe.workspace.arrays import Header


class GridHeader(Header, kw_only=True, frozen=True):
    """Of a slide's patch coordinates. `mpp` is that of level 0, and `doubt` runs from 0 to 1."""

    mpp: float
    mpp_source: str
    tissue_mm2: float
    ink_mm2: float
    blurred_patches: int
    doubt: float
    doubts: tuple[str, ...]
    # How many of the first doubts are about the file, and not about its mask
    file_doubt_count: int = 0
    # The share of the tissue that lies outside the areas to keep. None without such areas, and unset in earlier grids.
    cut_share: float | UnsetType | None = UNSET


class FeatureHeader(Header, kw_only=True, frozen=True):
    """Of a slide's features, which are float16 [patch_count, width]."""

    fingerprint: str
    width: int
    weights_digest: str | None = None
    damaged_patches: int = 0
    # The key that the slide would have without regions. Features with the same one are of the same pixels.
    scan_key: str = ""
    # Set where imported coordinates are in microns, as `coords_um`
    patch_size_um: float | None = None
    # Device, precision, threads and library versions: recorded, and not part of the key
    made_with: dict[str, str | int] = {}
    # Of imported features, which have no record: the id, which a file name may cut short, and whether `train` uses them
    slide_id: str = ""
    in_cohort: bool = True

    @property
    def has_coordinates(self) -> bool:
        """False for features that were imported without their places, or without their patches' size."""
        return bool(self.patch_size_level0 or self.patch_size_um)
