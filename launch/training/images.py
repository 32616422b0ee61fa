"""Reading and augmenting the files of an image folder."""

import functools
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from training.failures import require
from training.image_folder import ImageFiles

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
LONGEST_RATIO = 32  # of the sides of an image that is resized whole


def read_rgb(path: Path) -> Image.Image:
    """The image as a viewer shows it: upright, and on white where it is transparent."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    deep_pgm = (file.format, image.mode) == ("PPM", "I")  # Pillow scales these to 16 bits
    if image.mode.startswith("I;16") or deep_pgm:  # convert() would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def centre(image: Image.Image, size: int) -> Image.Image:
    """The middle square of `size`, once the shorter side is resized to 8/7 of that."""
    short = round(size / 0.875)
    if max(image.size) <= LONGEST_RATIO * min(image.size):
        cropped: Image.Image = v2.CenterCrop(size)(v2.Resize(short)(image))
        return cropped
    # Resized whole, a strip of 2000 x 1 would take 500 MB. This differs only by roundings.
    spans = []
    for side in image.size:
        resized = int(short * side / min(image.size))
        start = round((resized - size) / 2)
        spans.append((start * side / resized, (start + size) * side / resized))
    (left, right), (top, bottom) = spans
    return image.resize((size, size), Image.Resampling.BILINEAR, (left, top, right, bottom))


class Images(Dataset[tuple[Tensor, int, str]]):
    """Maps (index, seed) to (pixels, label, why the file is unreadable or "").

    The seed fixes the augmentation, whichever process reads the image, and whenever it does.
    """

    def __init__(
        self, files: ImageFiles, size: int, augment: bool, pretrained_name: str | None = None
    ) -> None:
        self.files, self.size = files, size
        mean, std = IMAGENET_MEAN, IMAGENET_STD
        if pretrained_name:  # timm knows these without the hub
            known = require("timm", "a timm model").get_pretrained_cfg(pretrained_name)
            mean, std = known.mean, known.std
        if augment:
            crop = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]
        else:
            crop = [functools.partial(centre, size=size)]
        to_float = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
        self.transform = v2.Compose([*crop, *to_float, v2.Normalize(mean, std)])

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, int, str]:
        index, seed = key
        path, label = self.files.root / self.files.names[index], self.files.labels[index]
        try:
            image = read_rgb(path)
        except Exception as error:  # Pillow's decoders raise many kinds
            blank = torch.zeros(3, self.size, self.size)
            return blank, label, f"can't read the image {path}: {error}"
        torch.default_generator.manual_seed(seed)
        return self.transform(image), label, ""
