"""Small pictures for pages."""

import base64

import cv2
import numpy as np

PATCH_PX = 192


def jpeg(pixels: np.ndarray, quality: int = 85) -> bytes:
    """Of RGB pixels."""
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), (cv2.IMWRITE_JPEG_QUALITY, quality))
    return encoded.tobytes()


def embedded(picture: bytes) -> str:
    """An address that holds the JPEG itself, so that its page needs no other file."""
    return f"data:image/jpeg;base64,{base64.b64encode(picture).decode()}"
