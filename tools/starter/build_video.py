"""Rebuild the video starter and the videos of its example, in about 50 minutes on one core.

python tools/starter/build_video.py [--font NotoColorEmoji.ttf]
"""

import click
import clips
import diffusers
import numpy as np
import torch
from build import DEBIAN_FONT, HERE
from images import BACKGROUNDS, SIDE, read_glyphs
from text import Vocabulary
from video_autoencoder import sharpen_decoder, train_autoencoder
from video_denoiser import train_denoiser

from diffloom.families.wan import NATIVE_CLIP, autoencoder
from diffloom.io.hub import BUNDLED
from diffloom.io.storage import atomically

WORDS = Vocabulary([clips.DIRECTIONS, BACKGROUNDS, clips.SUBJECTS], 32, ["moving"])


@torch.no_grad()
def encoded(vae, glyphs):
    """Return the videos' latents, their captions' states, and those of the empty caption."""
    frames, captions = zip(*clips.training_clips(glyphs), strict=True)
    pixels = torch.from_numpy(np.array([np.stack(each) for each in frames])).movedim(-1, 1) / 127.5 - 1
    latents = torch.cat([autoencoder.SPEC.encode(vae, each)[0] for each in pixels.split(16)])
    tokens = WORDS.tokenizer()([*captions, ""], padding="max_length", max_length=10, return_tensors="pt")
    states = WORDS.umt5().eval()(tokens.input_ids).last_hidden_state * tokens.attention_mask[..., None]
    return latents, states[:-1], states[-1]


def install(vae, denoiser):
    pipeline = diffusers.WanPipeline(
        tokenizer=WORDS.tokenizer(),
        text_encoder=WORDS.umt5().half(),
        vae=vae.half(),
        transformer=denoiser.half(),
        scheduler=diffusers.UniPCMultistepScheduler(
            flow_shift=3.0, use_flow_sigmas=True, prediction_type="flow_prediction"
        ),
    )
    pipeline.register_to_config(**{NATIVE_CLIP: {"side": SIDE, "frames": clips.FRAMES, "fps": clips.FPS}})
    with atomically(BUNDLED["starter-video"]) as partial:
        pipeline.save_pretrained(partial)


@click.command(help=__doc__)
@click.option("--font", default=DEBIAN_FONT, type=click.Path(exists=True), help="From fonts-noto-color-emoji.")
def main(font):
    vae = train_autoencoder(glyphs := read_glyphs(font))
    sharpen_decoder(vae, glyphs)
    install(vae, train_denoiser(*encoded(vae, glyphs)))
    with atomically(HERE.parents[1] / "examples" / "bounce") as partial:
        clips.write_bounces(glyphs, partial)


if __name__ == "__main__":
    main()
