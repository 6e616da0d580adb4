"""Small pictures for pages."""

import base64

import numpy as np
import simplejpeg

PATCH_PX = 192


def jpeg(pixels: np.ndarray, quality: int = 85) -> bytes:
    """Of RGB pixels."""
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling="420")


def embedded(picture: bytes) -> str:
    """An address that holds the JPEG itself, so that its page needs no other file."""
    return f"data:image/jpeg;base64,{base64.b64encode(picture).decode()}"
