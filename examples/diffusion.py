"""Trains a small diffusers UNet under Accelerate, to draw coloured discs.

    pip install ".[examples]"
    torchrun --nproc-per-node 2 examples/diffusion.py

What the program saves is an ordinary pipeline, which draws a picture without syncnorm:

    DDPMPipeline.from_pretrained("runs/diffusion")(num_inference_steps=50).images[0]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from torch import Tensor, nn

import syncnorm

IMAGES_PER_RANK, SIZE, NOISE_LEVELS = 8, 16, 1000


def draw_discs(count: int, rng: torch.Generator) -> Tensor:
    """One disc of any colour on black in each picture, with values from -1 to 1."""
    x, y, radius = torch.rand(3, count, 1, 1, 1, generator=rng)
    line = torch.linspace(-0.5, 1.5, SIZE)
    inside = torch.hypot(line - x, line[:, None] - y) < 0.3 + 0.3 * radius
    colour = torch.rand(count, 3, 1, 1, generator=rng)
    return torch.where(inside, colour * 2 - 1, -1)


def denoising_loss(
    unet: nn.Module, scheduler: DDPMScheduler, count: int, rng: torch.Generator
) -> Tensor:
    """How far the UNet is from telling the noise that was added to new pictures."""
    device = next(unet.parameters()).device
    clean = draw_discs(count, rng).to(device)
    noise = torch.randn(clean.shape, generator=rng).to(device)
    levels = torch.randint(NOISE_LEVELS, (count,), generator=rng).to(device)
    return F.mse_loss(unet(scheduler.add_noise(clean, noise, levels), levels).sample, noise)


@torch.no_grad()
def held_out_loss(unet: nn.Module, scheduler: DDPMScheduler) -> float:
    return denoising_loss(unet, scheduler, 64, torch.Generator().manual_seed(0)).item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a diffusion model under Accelerate.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", default="runs/diffusion")
    args = parser.parse_args()
    os.makedirs(args.output, exist_ok=True)  # a bad path fails now, and not after training

    # Accelerate can start the ranks by itself. These lines also let two ranks share one GPU.
    device = syncnorm.init_distributed()
    on_gpu = device.type == "cuda"
    if on_gpu:
        os.environ["LOCAL_RANK"] = str(device.index)  # Accelerate takes this for the GPU's number
    accelerator = Accelerator(cpu=not on_gpu, mixed_precision="bf16" if on_gpu else "no")

    torch.manual_seed(0)
    scheduler = DDPMScheduler(NOISE_LEVELS)
    unet = UNet2DModel(
        sample_size=SIZE,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
    )
    # Each GroupNorm runs the SiLU after it too, and under autocast writes bfloat16 directly.
    unet = syncnorm.convert(unet, fuse=True, out_dtype="autocast")  # before prepare wraps it
    accelerator.print(syncnorm.report(unet))
    optimiser = torch.optim.AdamW(unet.parameters(), lr=1e-3)
    model, optimiser = accelerator.prepare(unet, optimiser)

    before = held_out_loss(unet, scheduler)
    rng = torch.Generator().manual_seed(1 + accelerator.process_index)
    for _ in range(args.steps):
        optimiser.zero_grad()
        accelerator.backward(denoising_loss(model, scheduler, IMAGES_PER_RANK, rng))
        optimiser.step()
    after = held_out_loss(unet, scheduler)

    if accelerator.is_main_process:
        DDPMPipeline(unet, scheduler).save_pretrained(args.output)
        print(f"held-out loss on {accelerator.num_processes} ranks: {before:.4f} -> {after:.4f}")
        print(f"saved in {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
