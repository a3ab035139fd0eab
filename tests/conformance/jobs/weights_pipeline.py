"""A diffusion pipeline whose UNet and VAE each fit the card, and do not fit it together."""

# card 180 MiB, host 144 MiB, cards 1
import torch
from diffusers import DDIMScheduler, LDMPipeline, UNet2DModel, VQModel

# %% setup
torch.manual_seed(0)
unet = UNet2DModel(
    4,
    3,
    3,
    layers_per_block=1,
    block_out_channels=(320, 384),
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
)
vae = VQModel(block_out_channels=(448,), layers_per_block=1)
LDMPipeline(vae, unet, DDIMScheduler()).save_pretrained("saved")
print([sum(p.nbytes for p in part.parameters()) >> 20 for part in (unet, vae)])
del unet, vae

# %% load fit
pipe = LDMPipeline.from_pretrained("saved").to("cuda")

# %% draw fit
observed["image"] = pipe(
    num_inference_steps=3, generator=torch.Generator().manual_seed(0), output_type="np"
).images
