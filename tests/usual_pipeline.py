"""The usual way to extract features: the baseline for speed, and the independent answer for correctness.

Each patch is read with OpenSlide, resized with PIL, normalised with torchvision, and batched by a DataLoader for an
eager timm model.
"""

import openslide
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision import transforms


class Patches(torch.utils.data.Dataset):
    def __init__(
        self, path, coords, size_level0_px, input_px=224, mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD
    ):
        self.path, self.coords, self.size, self.slide = path, coords, (int(size_level0_px),) * 2, None
        resize = transforms.Resize(input_px, transforms.InterpolationMode.BILINEAR)
        self.transform = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(mean, std)])

    def __len__(self):
        return len(self.coords)

    def read(self, index) -> Image.Image:
        self.slide = self.slide or openslide.OpenSlide(self.path)  # each worker opens its own
        return self.slide.read_region(tuple(self.coords[index].tolist()), 0, self.size).convert("RGB")

    def __getitem__(self, index):
        return self.transform(self.read(index))


@torch.inference_mode()
def usual_features(patches, model, batch_size, workers=0, device="cpu"):
    on_gpu = device != "cpu"
    loader = torch.utils.data.DataLoader(patches, batch_size, num_workers=workers, pin_memory=on_gpu)
    with torch.autocast("cuda", torch.float16, enabled=on_gpu):
        outputs = (model(batch.to(device, non_blocking=True)) for batch in loader)
        return torch.cat(
            [(out[-1].mean((2, 3)) if isinstance(out, list) else out).float().cpu() for out in outputs]
        ).numpy()
