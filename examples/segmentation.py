"""Fine-tunes a segmentation model at two images a rank, with and without synchronisation.

    pip install ".[examples]"
    torchrun --nproc-per-node 2 examples/segmentation.py

The model is torchvision's DeepLabV3 head, untrained, on the first three stages of a ResNet-18 that
was pretrained on ImageNet. It learns to tell triangles, squares and discs apart in generated
pictures. The two runs have the same starting weights, pictures and steps. They differ only in
whether a batch norm takes its statistics from one rank's two images, or from those of all ranks.
"""

import argparse
import random
from typing import Literal

import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torchvision.models.segmentation.deeplabv3 import DeepLabHead
from torchvision.transforms.functional import pil_to_tensor

import syncnorm

IMAGES_PER_RANK, SIZE = 2, 64
SIDES = {1: 3, 2: 4, 3: 60}  # of each class's polygon; class 0 is the background
CLASSES = 1 + len(SIDES)


def draw_batch(count: int, seed: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Pictures of three shapes each, and every pixel's class. Colour says nothing of the class."""
    rng = random.Random(seed)
    pictures, masks = [], []
    for _ in range(count):
        picture = Image.new("RGB", (SIZE, SIZE), tuple(rng.randbytes(3)))
        mask = Image.new("L", (SIZE, SIZE))
        for label in rng.choices(list(SIDES), k=3):
            circle = rng.uniform(8, SIZE - 8), rng.uniform(8, SIZE - 8), rng.uniform(10, 18)
            shape = circle, SIDES[label], rng.uniform(0, 360)
            ImageDraw.Draw(picture).regular_polygon(*shape, fill=tuple(rng.randbytes(3)))
            ImageDraw.Draw(mask).regular_polygon(*shape, fill=label)
        pictures.append(pil_to_tensor(picture) / 64 - 2)  # about the range of ImageNet's inputs
        masks.append(pil_to_tensor(mask)[0].long())
    return torch.stack(pictures).to(device), torch.stack(masks).to(device)


class DeepLab(nn.Module):
    def __init__(self, backbone: str) -> None:
        super().__init__()
        self.backbone = timm.create_model(
            backbone, pretrained=True, features_only=True, out_indices=[3], output_stride=8
        )
        (channels,) = self.backbone.feature_info.channels()
        self.head = DeepLabHead(channels, CLASSES, atrous_rates=(1, 2, 3))  # for small pictures

    def forward(self, pictures: Tensor) -> Tensor:
        (features,) = self.backbone(pictures)
        return F.interpolate(self.head(features), pictures.shape[2:], mode="bilinear")


def fine_tune(
    args: argparse.Namespace, exchange: Literal["local", "auto"], device: torch.device
) -> nn.Module:
    torch.manual_seed(args.seed)
    model = DeepLab(args.backbone).to(device)
    model = syncnorm.convert(model, fuse=True, exchange=exchange)  # before DDP wraps it
    ddp = nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.AdamW(ddp.parameters(), lr=1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimiser, args.steps, power=0.9)
    torch.manual_seed(args.seed + dist.get_rank())  # each rank has its own dropout
    for step in range(args.steps):
        seed = f"run {args.seed}, step {step}, rank {dist.get_rank()}"
        pictures, masks = draw_batch(IMAGES_PER_RANK, seed, device)
        optimiser.zero_grad()
        F.cross_entropy(ddp(pictures), masks).backward()
        optimiser.step()
        schedule.step()
    return model


@torch.no_grad()
def mean_iou(model: nn.Module, device: torch.device) -> float:
    """Intersection over union on 100 unseen pictures, averaged over the classes."""
    pictures, masks = draw_batch(100, "held out", device)
    predicted = F.one_hot(model.eval()(pictures).argmax(1), CLASSES).flatten(0, 2)
    true = F.one_hot(masks, CLASSES).flatten(0, 2)
    return ((predicted & true).sum(0) / (predicted | true).sum(0)).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune with and without synchronisation.")
    parser.add_argument(
        "--backbone",
        default="hf-hub:timm/resnet18.a1_in1k",
        help="one of timm's ResNets, as hf-hub:NAME or local-dir:FOLDER",
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    device = syncnorm.init_distributed()
    for name in "without", "with":
        model = fine_tune(args, "local" if name == "without" else "auto", device)
        if dist.get_rank() == 0:  # a model in eval mode never waits for other ranks
            print(f"mean IoU {name} synchronisation: {mean_iou(model, device):.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
