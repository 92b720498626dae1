"""The scripts that people would write without diffloom. Each imports only what it needs.

python benchmarks/scripts.py generate MODEL DTYPE SIDE STEPS FILE.png
python benchmarks/scripts.py generate_in_cpp FILE.safetensors DTYPE SIDE STEPS FILE.png
python benchmarks/scripts.py train_sana MODEL DTYPE SIDE STEPS PHOTOS
"""

import inspect
import os
import sys
from pathlib import Path

PROMPT = "a fox on a blue background"
# diffusers would import it only because diffloom has installed it, which would slow these scripts unfairly.
sys.modules["bitsandbytes"] = None


def generate(model, dtype, side, steps, file):
    import torch
    from diffusers import DiffusionPipeline

    pipeline = DiffusionPipeline.from_pretrained(model, dtype=getattr(torch, dtype))
    extra = {"use_resolution_binning": False} if "Sana" in type(pipeline).__name__ else {}
    pipeline(prompt=PROMPT, width=side, height=side, num_inference_steps=steps, **extra).images[0].save(file)


def generate_in_cpp(checkpoint, dtype, side, steps, file):
    """Its flash attention and its direct convolutions were no faster on a CPU."""
    from stable_diffusion_cpp import StableDiffusion

    model = StableDiffusion(model_path=checkpoint, n_threads=len(os.sched_getaffinity(0)), verbose=False)
    model.generate_image(PROMPT, width=side, height=side, sample_steps=steps, sample_method="euler")[0].save(file)


def train_sana(model, dtype, side, steps, photos):
    """As diffusers' example trainer does, with latents and text states computed once, as generation encodes them."""
    import peft
    import torch
    from diffusers import DiffusionPipeline, training_utils
    from PIL import Image, ImageOps

    pipeline, examples = DiffusionPipeline.from_pretrained(model, dtype=getattr(torch, dtype)), []
    usual = inspect.signature(pipeline.__call__).parameters["complex_human_instruction"].default
    with torch.no_grad():
        for path in sorted(Path(photos).glob("*.jpg")):
            pixels = pipeline.image_processor.preprocess(ImageOps.fit(Image.open(path), (side, side)))
            latents = pipeline.vae.encode(pixels.to(pipeline.dtype)).latent * pipeline.vae.config.scaling_factor
            caption = path.with_suffix(".txt").read_text()
            examples.append((latents, *pipeline.encode_prompt(caption, False, complex_human_instruction=usual)[:2]))
    denoiser = pipeline.transformer.requires_grad_(False)
    denoiser.add_adapter(peft.LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    training_utils.cast_training_params(denoiser)
    optimizer = torch.optim.AdamW([each for each in denoiser.parameters() if each.requires_grad], 1e-4)
    for step in range(steps):
        latents, states, mask = examples[step % len(examples)]
        noise, level = torch.randn_like(latents), torch.rand(1)
        with torch.autocast("cpu", latents.dtype, enabled=dtype != "float32"):
            noisy = torch.lerp(latents, noise, level.item())
            prediction = denoiser(noisy, states, 1000 * level, encoder_attention_mask=mask).sample
        torch.nn.functional.mse_loss(prediction.float(), (noise - latents).float()).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
    pipeline.save_lora_weights(Path(photos).with_name("stock"), peft.get_peft_model_state_dict(denoiser))


if __name__ == "__main__":
    name, model, dtype, side, steps, place = sys.argv[1:]
    globals()[name](model, dtype, int(side), int(steps), place)
