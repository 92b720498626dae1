"""The FLUX.2 [dev] family: a larger version of klein's transformer, with distilled guidance and Mistral 3."""

from collections.abc import Collection
from dataclasses import replace

import diffusers
import transformers

from diffloom import spec
from diffloom.errors import InputError
from diffloom.families import klein
from diffloom.families.shared import seeded
from diffloom.families.shared.files import has_key, last_dim
from diffloom.families.shared.language_models import language_model
from diffloom.spec import Network, Pipeline, Sampling, Shapes, Source, Tokenizer

_WIDTH = 6144
_CHAT = "{% for each in messages %}[{{ each.role }}]{{ each.content[0].text }}{% endfor %}"


def _count_tokens(tokenizer: Tokenizer, caption: str) -> int:
    """Count a caption's tokens, including those of the system message, which shares the same limit."""
    from diffusers.pipelines.flux2.pipeline_flux2 import format_input

    chat = tokenizer.apply_chat_template(format_input([caption])[0], tokenize=False, add_generation_prompt=False)
    return len(tokenizer.encode(chat, add_special_tokens=False, verbose=False))


_MISTRAL = language_model(
    lambda index: (10, 20, 30),
    encode=spec.encoded_by_pipeline("Flux2Pipeline", "states"),
    reads_padding=True,
    preamble_tokens=34,
    count_tokens=_count_tokens,
)


def _text_places(network: Network, keys: Collection[str]) -> dict[str, spec.Place]:
    if "token_embd.weight" in keys:
        raise InputError(
            "diffloom cannot read Mistral from a GGUF file, which stores its queries and keys in another order; "
            "give the text encoder as a safetensors file, which may be in fp8 or NVFP4"
        )
    return _MISTRAL.places(network, keys)


def _adjust(source: Source, sampling: Sampling) -> Sampling:
    if sampling.negative:
        raise InputError.about("FLUX.2 [dev] cannot use a negative prompt, as it has no CFG; leave out $negative")
    return sampling


def _recognises_lora(shapes: Shapes) -> bool:
    """Recognise a LoRA for FLUX.2 [dev] by its width, since its layers have the same names as klein's."""
    width = last_dim("(qkv|to_q)_lora_(down|A)", shapes)
    return width == _WIDTH and has_key("(double|single|single_transformer)_blocks", shapes)


def _tiny_pipeline() -> Pipeline:
    tiny_klein = klein.SPEC.tiny_pipeline()
    tokenizer = seeded.qwen_tokenizer()
    tokenizer.chat_template = _CHAT
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = seeded.qwen_sizes(32, head_dim=4, model_type="mistral")
    config = transformers.Mistral3Config(
        vision_config=vision | {"model_type": "pixtral"}, text_config=text, tie_word_embeddings=False
    )
    transformer = type(tiny_klein.transformer).from_config(tiny_klein.transformer.config, guidance_embeds=True)
    transformer.load_state_dict(tiny_klein.transformer.state_dict(), strict=False)
    return diffusers.Flux2Pipeline(
        transformer=transformer,
        vae=tiny_klein.vae,
        text_encoder=transformers.Mistral3ForConditionalGeneration(config),
        tokenizer=tokenizer,
        scheduler=tiny_klein.scheduler,
    )


SPEC = replace(
    klein.SPEC,
    title="FLUX.2 [dev]",
    licence="Non-commercial",
    components=(klein.SPEC.denoiser, replace(_MISTRAL, places=_text_places), klein.SPEC.autoencoder),
    pipelines=spec.PipelineSpec(
        classes={"": {"text": "Flux2Pipeline", "edit": "Flux2Pipeline"}},
        tune=klein.SPEC.pipelines.tune,
        call_names=spec.CALL_NAMES | {"true_cfg": "true_cfg_scale"},  # As in FLUX.1, the guidance is the embedded one.
        embeds=klein.SPEC.pipelines.embeds,
        as_latents=klein.SPEC.pipelines.as_latents,
        adjust=_adjust,
        negative_text=lambda index, negative: None,
        most_references=None,
        reference_size=klein.SPEC.pipelines.reference_size,
    ),
    adapters=spec.AdapterSpec(
        recognises=_recognises_lora,
        architecture=lambda source: "Flux.2-dev",
        kohya_header=klein.SPEC.adapters.kohya_header,
    ),
    base_of=lambda shapes, name: None,
    tiny_pipeline=_tiny_pipeline,
)
