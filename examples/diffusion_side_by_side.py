"""Draw the same pictures with a float and an int8 diffusion model. Needs diffusers and pillow.

The top row of the saved image is float, and the bottom row int8.
"""

import sys
import time

import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from diffusers.utils import make_image_grid

import bitlathe as bl

NAME = "google/ddpm-cifar10-32"
PICTURES, STEPS = 6, 20

path = sys.argv[1] if len(sys.argv) > 1 else "side_by_side.png"
pipeline = DDIMPipeline(UNet2DModel.from_pretrained(NAME), DDIMScheduler.from_pretrained(NAME))


def draw(label):
    started = time.perf_counter()
    noise = torch.Generator().manual_seed(0)
    images = pipeline(PICTURES, generator=noise, num_inference_steps=STEPS).images
    print(f"{label}: {(time.perf_counter() - started) / STEPS:.2f} s a step")
    return images


pictures = draw("float32")
bl.quantize(pipeline.unet)
pictures += draw("int8")
make_image_grid(pictures, rows=2, cols=PICTURES, resize=128).save(path)
print(f"saved {path}")
