"""The named encoders, as rows of data. Imports no torch."""

import re
from typing import Any, NamedTuple

from wsipipe.recipes import Colour, EncoderRecipe


class CatalogRow(NamedTuple):
    """A named encoder: how to build it, and what `wsipipe encoders` says of it."""

    recipe: EncoderRecipe
    width: int
    parameters_m: int
    # The patch side at 0.5 µm/px that the encoder was made for
    patch_px: int
    licence: str
    gated: bool
    advice: str


_Statistics = tuple[Colour, Colour]
IMAGENET: _Statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_OPTIMUS: _Statistics = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_LUNIT: _Statistics = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
_HIBOU: _Statistics = (0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)
_CLIP: _Statistics = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_HALF: _Statistics = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)

_SCALED = {"img_size": 224, "init_values": 1e-5}
_SWIGLU = {**_SCALED, "mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
_VIRCHOW = {**_SWIGLU, "mlp_ratio": 5.3375}
_UNI2 = {
    **_SWIGLU,
    **{"patch_size": 14, "depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 2.66667 * 2},
    **{"no_embed_class": True, "reg_tokens": 8},
}
_KAIKO_REPO = "1aurent/{}.kaiko_ai_towards_large_pathology_fms"
_NC_ND = "CC BY-NC-ND"


def _recipe(
    name: str, timm_name: str, repo: str, statistics: _Statistics, arguments: dict[str, Any], **rest: Any
) -> EncoderRecipe:
    return EncoderRecipe(name, timm_name, arguments, repo, mean=statistics[0], std=statistics[1], **rest)


# fmt: off
_ROWS = [
    CatalogRow(_recipe("resnet50", "resnet50.tv_in1k", "timm/resnet50.tv_in1k", IMAGENET,
                       {"features_only": True, "out_indices": [3]}, pooling="spatial_mean"),
               1024, 9, 256, "BSD-3-Clause", False, "Default. CLAM's protocol; runs on a laptop"),
    CatalogRow(_recipe("midnight", "vit_giant_patch14_dinov2", "kaiko-ai/midnight", _HALF, _SCALED,
                       weights_layout="transformers", pooling="class_and_mean"),
               3072, 1135, 224, "MIT", False, "First choice with a GPU"),
    CatalogRow(_recipe("h-optimus-0", "vit_giant_patch14_reg4_dinov2", "bioptimus/H-optimus-0", _OPTIMUS, _SCALED),
               1536, 1135, 224, "Apache-2.0", True, "Also a first choice with a GPU"),
    CatalogRow(_recipe("h-optimus-1", "vit_giant_patch14_reg4_dinov2", "bioptimus/H-optimus-1", _OPTIMUS, _SCALED),
               1536, 1135, 224, _NC_ND, True, ""),
    CatalogRow(_recipe("h0-mini", "vit_base_patch14_reg4_dinov2", "bioptimus/H0-mini", _OPTIMUS,
                       {**_SWIGLU, "mlp_ratio": 5.33334}),
               768, 86, 224, _NC_ND, True, "For a small GPU"),
    CatalogRow(_recipe("uni", "vit_large_patch16_224", "MahmoodLab/UNI", IMAGENET, _SCALED),
               1024, 303, 256, _NC_ND, True, ""),
    CatalogRow(_recipe("uni2-h", "vit_giant_patch14_224", "MahmoodLab/UNI2-h", IMAGENET, _UNI2),
               1536, 681, 256, _NC_ND, True, ""),
    CatalogRow(_recipe("virchow", "vit_huge_patch14_224", "paige-ai/Virchow", IMAGENET, _VIRCHOW,
                       interpolation="bicubic", pooling="class_and_mean"),
               2560, 631, 224, "Apache-2.0", True, ""),
    CatalogRow(_recipe("virchow2", "vit_huge_patch14_224", "paige-ai/Virchow2", IMAGENET,
                       {**_VIRCHOW, "reg_tokens": 4}, interpolation="bicubic", pooling="class_and_mean"),
               2560, 631, 224, _NC_ND, True, ""),
    CatalogRow(_recipe("prov-gigapath", "vit_giant_patch14_dinov2", "prov-gigapath/prov-gigapath", IMAGENET,
                       {**_SCALED, "patch_size": 16}, resize_px=256, interpolation="bicubic"),
               1536, 1135, 256, "Apache-2.0, research only", True, ""),
    *(
        CatalogRow(_recipe(f"kaiko-{size}", timm_name, _KAIKO_REPO.format(timm_name), _HALF, {"img_size": 224}),
                   width, parameters_m, 256, "Kaiko non-commercial", False, advice)
        for size, timm_name, width, parameters_m, advice in (
            ("s16", "vit_small_patch16_224", 384, 22, "A pathology encoder for a CPU"),
            ("s8", "vit_small_patch8_224", 384, 22, ""),
            ("b16", "vit_base_patch16_224", 768, 86, ""),
            ("b8", "vit_base_patch8_224", 768, 86, ""),
            ("l14", "vit_large_patch14_reg4_dinov2", 1024, 303, ""),
        )
    ),
    *(
        CatalogRow(_recipe(f"lunit-s{side}", f"vit_small_patch{side}_224",
                           f"1aurent/vit_small_patch{side}_224.lunit_dino", _LUNIT, {}),
                   384, 22, 224, "Lunit non-commercial", False, "")
        for side in (16, 8)
    ),
    CatalogRow(_recipe("phikon", "vit_base_patch16_224", "owkin/phikon", IMAGENET, {"img_size": 224},
                       weights_layout="transformers"),
               768, 86, 224, "Owkin non-commercial", False, ""),
    CatalogRow(_recipe("phikon-v2", "vit_large_patch16_224", "owkin/phikon-v2", IMAGENET, _SCALED,
                       weights_layout="transformers", interpolation="bicubic"),
               1024, 303, 224, "Owkin non-commercial", False, ""),
    CatalogRow(_recipe("hibou-b", "vit_base_patch14_reg4_dinov2", "histai/hibou-b", _HIBOU,
                       {**_SWIGLU, "mlp_ratio": 5.33334}, weights_layout="transformers", interpolation="bicubic"),
               768, 86, 224, "Apache-2.0", True, ""),
    CatalogRow(_recipe("hibou-l", "vit_large_patch14_reg4_dinov2", "histai/hibou-L", _HIBOU,
                       {**_SWIGLU, "mlp_ratio": 5.34375}, weights_layout="transformers", interpolation="bicubic"),
               1024, 304, 224, "Apache-2.0", True, ""),
    CatalogRow(_recipe("conch", "vit_base_patch16_224", "MahmoodLab/CONCH", _CLIP, {"img_size": 448},
                       weights_layout="conch", input_px=448, interpolation="bicubic", pooling="model"),
               512, 88, 512, _NC_ND, True, ""),
    CatalogRow(_recipe("dinov2", "vit_small_patch14_dinov2.lvd142m", "timm/vit_small_patch14_dinov2.lvd142m", IMAGENET,
                       {"img_size": 224}),
               384, 22, 256, "Apache-2.0", False, "Trained on natural images"),
]
# fmt: on

ENCODERS = {row.recipe.name: row for row in _ROWS}
# As TRIDENT and STAMP call them
_OTHER_NAMES = {
    "uni_v1": "uni",
    "uni_v2": "uni2-h",
    "uni2": "uni2-h",
    "conch_v1": "conch",
    "gigapath": "prov-gigapath",
    "midnight12k": "midnight",
}
# The commits that are downloaded. They are no part of a recipe, since the digest of the weights tells features apart.
REVISIONS = {
    "resnet50": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "dinov2": "4610ca143709d58a633b6397a74412c2c3842454",
    "uni": "b55a5ec6cade1a39edfe6534189a9b8ca7a022f0",
    "uni2-h": "d517a8dd47902dd7c308b3c36f63bce47e7b9a43",
    "virchow": "19eebc84ae33e79f1b2d866e6ff90ae50e522f9a",
    "virchow2": "3158645804b69e3f3bc4439d4116edddf0840a72",
    "prov-gigapath": "eba85dd46097c3eedfcc2a3a9a930baecb6bcc19",
    "phikon": "057cc0295895c2df3dd7681a89680da6015cbefe",
    "phikon-v2": "2ae989a9c40cffaa27f0a6cb29cc94d1d6f9a5fd",
    "conch": "f9ca9f877171a28ade80228fb195ac5d79003357",
}


def catalog_name(name: str) -> str:
    """The row that another tool means by this name, or else the name in lower case."""

    def key(spelt: str) -> str:
        return re.sub(r"[\W_]", "", spelt.casefold())

    rows = {key(spelt): row for spelt, row in (_OTHER_NAMES | {row: row for row in ENCODERS}).items()}
    return rows.get(key(name), name.casefold())


def encoder_recipe(name: str) -> EncoderRecipe:
    """A row's recipe. Any other name is transformers' or timm's, with that model's own size and statistics."""
    if row := ENCODERS.get(name.lower()):
        return row.recipe
    if name.lower().startswith("hf:"):
        repo = name[len("hf:") :].strip()
        return EncoderRecipe(f"hf:{repo}", "", hub_repo=repo, weights_layout="transformers_model", input_px=None)
    return EncoderRecipe(name, name, input_px=None, pooling="model")
