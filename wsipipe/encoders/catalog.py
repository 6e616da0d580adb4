"""The named encoders, as rows of data. Imports no torch."""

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
_IMAGENET: _Statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_OPTIMUS: _Statistics = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_LUNIT: _Statistics = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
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
    CatalogRow(_recipe("resnet50", "resnet50.tv_in1k", "timm/resnet50.tv_in1k", _IMAGENET,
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
    CatalogRow(_recipe("uni", "vit_large_patch16_224", "MahmoodLab/UNI", _IMAGENET, _SCALED),
               1024, 303, 256, _NC_ND, True, ""),
    CatalogRow(_recipe("uni2-h", "vit_giant_patch14_224", "MahmoodLab/UNI2-h", _IMAGENET, _UNI2),
               1536, 681, 256, _NC_ND, True, ""),
    CatalogRow(_recipe("virchow", "vit_huge_patch14_224", "paige-ai/Virchow", _IMAGENET, _VIRCHOW,
                       interpolation="bicubic", pooling="class_and_mean"),
               2560, 631, 224, "Apache-2.0", True, ""),
    CatalogRow(_recipe("virchow2", "vit_huge_patch14_224", "paige-ai/Virchow2", _IMAGENET,
                       {**_VIRCHOW, "reg_tokens": 4}, interpolation="bicubic", pooling="class_and_mean"),
               2560, 631, 224, _NC_ND, True, ""),
    CatalogRow(_recipe("prov-gigapath", "vit_giant_patch14_dinov2", "prov-gigapath/prov-gigapath", _IMAGENET,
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
    CatalogRow(_recipe("dinov2", "vit_small_patch14_dinov2.lvd142m", "timm/vit_small_patch14_dinov2.lvd142m", _IMAGENET,
                       {"img_size": 224}),
               384, 22, 256, "Apache-2.0", False, "Trained on natural images"),
]
# fmt: on

ENCODERS = {row.recipe.name: row for row in _ROWS}


def encoder_recipe(name: str) -> EncoderRecipe:
    """A row's recipe. Any other name is taken as timm's, with that model's own size, statistics and pooling."""
    if row := ENCODERS.get(name.lower()):
        return row.recipe
    return EncoderRecipe(name, name, input_px=None, pooling="model")
