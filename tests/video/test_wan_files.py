"""Wan's checkpoints and adapters as people download them."""

import functools
import re

import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.families import wan as family
from diffloom.loras.choice import AdapterChoice
from diffloom.loras.experts import expert_in, expert_of_adapter, partner_of
from diffloom.options import ModelChoice, Split
from diffloom.serving.requests.validation import ClientRequest
from diffloom.weights import files
from support import video
from support.commands import refusal, succeed
from support.compiling import counting_graphs
from support.marks import exhaustive
from support.ranks import on_ranks
from support.servers import draw_together
from support.video import clip_of, distance, drawn, first_frame, original_name, stock_wan, write_lora


def original(network, prefix=""):
    return {prefix + original_name(key): each for key, each in network.state_dict().items()}


def test_an_original_file_draws_as_its_folder(wan, tmp_path):
    stock = stock_wan(wan("clip"))
    converted = convert_wan_transformer_to_diffusers(original(stock.transformer))
    assert converted.keys() == stock.transformer.state_dict().keys(), "diffusers must agree on the original names"
    save_file(original(stock.transformer, "model.diffusion_model."), file := tmp_path / "wan.safetensors")
    save_file(
        {
            f"vision_model.{key.removeprefix('vision_model.')}": each
            for key, each in stock.image_encoder.state_dict().items()
        },
        tmp_path / "clip.safetensors",
    )
    first_frame().save(photo := tmp_path / "photo.png")
    ours = drawn(
        file, tmp_path / "out", base=wan("clip"), image=photo, part={"image_encoder": tmp_path / "clip.safetensors"}
    )
    assert distance(ours, clip_of(stock, image=first_frame())) <= 1


def test_a_pair_of_fp8_experts_is_found_by_name(wan, tmp_path):
    stock, base = stock_wan(wan("experts")), wan("experts")
    paths = {name: tmp_path / f"wan2.2_t2v_{name}_noise_14B_fp8_scaled.safetensors" for name in ("high", "low")}
    for path, expert in zip(paths.values(), (stock.transformer, stock.transformer_2), strict=True):
        tensors = original(expert)
        for key, weight in [(key, each) for key, each in tensors.items() if each.ndim == 2]:
            scale = weight.abs().max() / 448
            tensors[key], tensors[key.replace(".weight", ".scale_weight")] = (
                (weight / scale).to(torch.float8_e4m3fn),
                scale,
            )
            weight.copy_(tensors[key].float() * scale)
        save_file(tensors | {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}, path)
    expected = clip_of(stock)
    assert max(distance(drawn(path, tmp_path / "out", base=base), expected) for path in paths.values()) <= 1
    other = paths["low"].rename(tmp_path / "second.safetensors")
    assert "--part transformer_2=FILE" in refusal("generate", paths["high"], "a", "-o", tmp_path, "--base", base)
    assert distance(drawn(paths["high"], tmp_path / "out", base=base, part={"transformer_2": other}), expected) <= 1


def test_the_authors_own_folders(wan, tmp_path, monkeypatch):
    """Their denoisers are in pieces, and their other networks in pickles, for which the base's stand in."""
    monkeypatch.setattr(files, "_PIECE_BYTES", 100_000)
    stock, folder = stock_wan(wan("experts")), tmp_path / "Wan2.2-T2V-A14B"
    for name, expert in (("high", stock.transformer), ("low", stock.transformer_2)):
        files.write_weights(folder / f"{name}_noise_model", "diffusers", original(expert).items())
        (folder / f"{name}_noise_model" / "config.json").write_text('{"_class_name": "WanModel"}')
    (folder / "Wan2.1_VAE.pth").write_bytes(b"never read")
    assert len(list(folder.glob("low*/*.safetensors"))) > 1
    for place in (folder, folder / "low_noise_model"):
        assert distance(drawn(place, tmp_path / "out", base=wan("experts")), clip_of(stock)) <= 1
    assert "not a diffusers folder" in refusal("generate", wan("experts") / "transformer", "a", "-o", tmp_path)


def test_a_gguf_file(wan, tmp_path):
    import gguf

    stock, writer = stock_wan(wan()), gguf.GGUFWriter(path := tmp_path / "wan.gguf", "wan")
    for key, tensor in original(stock.transformer).items():
        writer.add_tensor(key, tensor.numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    assert distance(drawn(path, tmp_path / "out", base=wan()), clip_of(stock)) <= 1


def test_the_5bs_autoencoder_and_the_original_text_encoder(wan, tmp_path):
    def renamed(network, rules):
        state = network.state_dict()
        for pattern, replacement in rules.items():
            state = {re.sub(pattern, replacement, key): each.clone() for key, each in state.items()}
        return state

    stock = stock_wan(wan("5b"))
    vae = {
        r"down_blocks\.(\d)\.downsampler": r"downsamples.\1.downsamples.2",
        r"up_blocks\.(\d)\.upsampler": r"upsamples.\1.upsamples.3",
        r"(down|up)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
        r"mid_block\.resnets\.1": "middle.2",
        r"mid_block\.resnets\.0": "middle.0",
        r"mid_block\.attentions\.0": "middle.1",
        **{
            rf"(\d)\.{name}": rf"\1.residual.{index}"
            for name, index in (("norm1", 0), ("conv1", 2), ("norm2", 3), ("conv2", 6))
        },
        "conv_in": "conv1",
        "norm_out": "head.0",
        "conv_out": "head.2",
        "post_quant_conv": "conv2",
        "quant_conv": "conv1",
    }
    text = {
        r"layer\.0\.SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
        r"layer\.0\.SelfAttention": "attn",
        r"layer\.(0)\.layer_norm": "norm1",
        r"layer\.(1)\.layer_norm": "norm2",
        r"layer\.1\.DenseReluDense": "ffn",
        "wi_0": "gate.0",
        "wi_1": "fc1",
        r"ffn\.wo": "ffn.fc2",
        "encoder.block": "blocks",
        "encoder.final_layer_norm": "norm",
        "shared|encoder.embed_tokens": "token_embedding",
    }
    save_file(renamed(stock.vae, vae), tmp_path / "vae.safetensors")
    save_file(renamed(stock.text_encoder, text), tmp_path / "umt5.safetensors")
    parts = {"vae": tmp_path / "vae.safetensors", "part": {"text_encoder": tmp_path / "umt5.safetensors"}}
    assert distance(drawn(wan("5b"), tmp_path / "out", size="64", **parts), clip_of(stock, size=(64, 64))) <= 1


@pytest.mark.parametrize("style", ["comfy", "musubi", "lightx2v"])
def test_adapters(style, wan, tmp_path):
    plain = clip_of(stock := stock_wan(wan()))
    write_lora(file := tmp_path / "style.safetensors", stock.transformer, style=style)(stock.transformer, 0.7)
    assert (
        distance(ours := drawn(wan(), tmp_path / "out", lora=f"{file}:0.7"), clip_of(stock))
        <= 1
        < distance(ours, plain)
    )


def test_an_adapter_finds_its_expert(wan, tmp_path):
    model, names = wan("experts"), ("Style_HIGH.safetensors", "style-lownoise.safetensors", "slow_motion.safetensors")
    changes = [write_lora(tmp_path / name, stock_wan(model).transformer, seed) for seed, name in enumerate(names)]

    def expected(*assigned):
        stock = stock_wan(model)
        for index, expert, scale in assigned:
            changes[index](getattr(stock, expert), scale)
        return clip_of(stock)

    high, low, plain = (str(tmp_path / name) for name in names)
    for chosen, assigned in (
        ([high, f"{low}:0.5"], [(0, "transformer", 1), (1, "transformer_2", 0.5)]),
        ([plain], [(2, "transformer", 1), (2, "transformer_2", 1)]),
        ([f"{plain}:0.5@low", f"{low}@high"], [(2, "transformer_2", 0.5), (1, "transformer", 1)]),
    ):
        assert distance(drawn(model, tmp_path / "out", lora=chosen), expected(*assigned)) <= 1
    again = succeed("generate", "--like", tmp_path / "out" / "00002", "-o", tmp_path / "again", "--format=png")
    assert distance(video.read_frames(again["images"][0]["path"]), expected(*assigned)) <= 1

    pipeline = diffloom.load(model, dtype="fp32")
    pipeline.load_lora_weights(plain, load_into_transformer_2=True)
    assert distance(clip_of(pipeline), expected((2, "transformer_2", 1))) <= 1
    assert "leave out @low" in refusal("generate", wan(), "a", "-o", tmp_path, "--lora", f"{plain}@low")


def test_both_experts_are_merged_and_a_marked_prompt_chooses_an_adapter(wan, tmp_path):
    stock, model = stock_wan(wan("experts")), wan("experts")
    write_lora(file := tmp_path / "ink_low.safetensors", stock.transformer)(stock.transformer_2)
    succeed("merge", model, "--lora", file, "-o", tmp_path / "merged")
    assert distance(clip_of(stock_wan(tmp_path / "merged")), expected := clip_of(stock)) <= 1
    marked = drawn(model, tmp_path / "out", "a fox<lora:ink_low>", prompt_syntax="a1111", loras=tmp_path)
    assert distance(marked, expected) <= 1


def test_a_first_frame_models_adapter_on_a_text_model(wan, tmp_path, caplog):
    """As in ComfyUI, the wider patch embedding is left out, and its bias is not."""
    add_to = write_lora(file := tmp_path / "a.safetensors", stock_wan(wan("clip")).transformer, style="lightx2v")
    stock = stock_wan(wan())
    add_to(stock.transformer)
    assert distance(drawn(wan(), tmp_path / "out", lora=file), clip_of(stock)) <= 1
    assert re.search("left out: .*k_img", caplog.text)


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"engine": "compile"}], ids=str)
def test_differences_of_norms_and_tables_are_switched(options, wan, tmp_path):
    stock = stock_wan(wan())
    plain = clip_of(stock, "snow")
    write_lora(file := tmp_path / "a.safetensors", stock.transformer, style="lightx2v")(stock.transformer, 0.7)
    with counting_graphs():
        pipeline = diffloom.load(wan(), dtype="fp32", **options)
        pipeline.load_lora_weights(file, adapter_name="a")
        pipeline.set_adapters("a", [[0.7, 0]])
        generators = [torch.Generator().manual_seed(1) for _ in range(2)]
        sizes = {"width": 48, "height": 48, "num_frames": 9, "num_inference_steps": 4, "guidance_scale": 4.5}
        adapted, without = 255 * pipeline(["a fox", "snow"], generator=generators, **sizes).frames
        assert distance(adapted, clip_of(stock)) <= 1
        assert distance(without, plain) <= 1
        if not options:
            pipeline.set_adapters("a", 0.7)
            pipeline.fuse_lora()
            assert distance(clip_of(pipeline), adapted) <= 1
            pipeline.unfuse_lora()
        pipeline.unload_lora_weights()
        assert distance(clip_of(pipeline, "snow"), plain) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor=1", *exhaustive(("tensor=2,stages=2",))])
def test_such_a_file_is_served_beside_a_request_without_it(split, wan, tmp_path):
    stock = stock_wan(wan())
    plain = clip_of(stock)
    (tmp_path / "loras").mkdir()
    write_lora(tmp_path / "loras" / "a.safetensors", stock.transformer, style="lightx2v")(stock.transformer, 0.7)
    settings = {"size": "48x48", "frames": 9, "steps": 4, "guidance": 4.5, "seed": 1}
    wishes = [ClientRequest("a fox", settings, each, is_video=True) for each in ([AdapterChoice("a", 0.7)], [], [])]
    options = {"split": split, "loras": tmp_path / "loras"}
    serve = functools.partial(draw_together, wan(), options, wishes)
    clips, batches = on_ranks(Split.parse(split).ranks, serve)[0]
    adapted, without, _ = (np.stack([np.asarray(frame, float) for frame in clip.frames]) for clip in clips)
    assert batches[0] > 1
    assert distance(adapted, clip_of(stock)) <= 1
    assert distance(without, plain) <= 1


def test_load_lora_weights_follows_the_files_name(wan, tmp_path):
    stock = stock_wan(wan("experts"))
    write_lora(file := tmp_path / "a_LN.safetensors", stock.transformer)(stock.transformer_2)
    pipeline = diffloom.load(wan("experts"), dtype="fp32")
    pipeline.load_lora_weights(file)
    assert distance(clip_of(pipeline), clip_of(stock)) <= 1


@pytest.mark.parametrize(
    ("name", "expert"),
    [
        ("Wan2.2-T2V-A14B-HighNoise-Q4_K_M.gguf", "high"),
        ("Wan22_Lightning_LOW_fp16.safetensors", "low"),
        ("high_heels_low_noise.safetensors", "low"),
        ("orbitLow.safetensors", "low"),
        ("orbitI2VHighV10.safetensors", "high"),
        ("MyHighway.safetensors", None),
        ("slow_highway_flower.safetensors", None),
        ("YELLOW_THIGH.safetensors", None),
        ("orbit_HN.safetensors", "high"),
        ("orbit_ln_e40.safetensors", "low"),
        ("low_poly_HN.safetensors", "high"),
        ("orbitLNv2.safetensors", "low"),
        ("orbit-22-H-e8.safetensors", "high"),
        ("orbit-22-L-e8.safetensors", "low"),
        ("orbit_L.safetensors", "low"),
        ("orbit_highV10.safetensors", "high"),
        ("orbit_lowV10.safetensors", "low"),
        ("orbit_i2vhigh.safetensors", "high"),
        ("orbit_LOWv2.safetensors", "low"),
        ("orbit_A14BHIGH.safetensors", "high"),
        ("high_heels_LOW.safetensors", "low"),
        ("low_poly.safetensors", None),
        ("HighSpeed_camera.safetensors", None),
        ("look_of_H.264.safetensors", None),
        ("with_clip_l.safetensors", None),
        ("john_kiln.safetensors", None),
        ("glow_noise.safetensors", None),
        ("orbitsLowNoise.safetensors", "low"),
        ("walk_low_rank32.safetensors", "low"),
    ],
)
def test_names_of_experts(name, expert):
    assert expert_in(name) == expert


def test_a_lone_letter_names_an_expert_only_in_a_pair(tmp_path):
    assert expert_of_adapter(tmp_path / "orbit-L-e8.safetensors", {}) == "low"
    assert expert_of_adapter(tmp_path / "anna_L.safetensors", {}) is None
    (tmp_path / "anna_H.safetensors").touch()
    assert expert_of_adapter(tmp_path / "anna_L.safetensors", {}) == "low"


@pytest.mark.parametrize("pair", [("a_HN", "a_LN"), ("a-H-e8", "a-L-e8"), ("low_poly_highV10", "low_poly_lowV10")])
def test_each_checkpoint_of_a_pair_finds_the_other(pair, tmp_path):
    high, low = (tmp_path / f"{name}.gguf" for name in pair)
    high.touch()
    low.touch()
    assert (partner_of(high), partner_of(low)) == (low, high)


@pytest.mark.parametrize(
    ("name", "timesteps", "suffix", "adapted"),
    [
        ("orbit_HN", None, "", ["transformer"]),
        ("orbit", "875,1000", "", ["transformer"]),
        ("high_jump", "0,900", "", ["transformer_2"]),
        ("orbit", "0,1000", "", ["transformer", "transformer_2"]),
        ("orbit_HN", None, "@both", ["transformer", "transformer_2"]),
        ("orbit_HN", "900,1000", "@v1", ["transformer", "transformer_2"]),
        ("low_poly", None, ":0.5@v1", ["transformer_2"]),
    ],
)
def test_the_header_or_the_name_chooses_the_expert(name, timesteps, suffix, adapted, wan, tmp_path):
    write_lora(file := tmp_path / f"{name}.safetensors", stock_wan(wan("experts")).transformer, style="musubi")
    save_file(load_file(file), file, {"modelspec.timestep_range": timesteps} if timesteps else None)
    updates = Model.open(ModelChoice(str(wan("experts")))).read_adapters([AdapterChoice.parse(f"{file}{suffix}")])
    assert sorted(updates) == adapted


@pytest.mark.parametrize(
    ("width", "channels", "more", "name", "base"),
    [
        (1536, 16, "", "wan.safetensors", "Wan2.1-T2V-1.3B"),
        (3072, 48, "", "wan.safetensors", "Wan2.2-TI2V-5B"),
        (5120, 16, "", "wan2.1_t2v_14B_fp8.safetensors", "Wan2.1-T2V-14B"),
        (5120, 16, "", "wan2.2_t2v_low_noise.safetensors", "Wan2.2-T2V-A14B"),
        (5120, 36, "", "a.gguf", "Wan2.2-I2V-A14B"),
        (5120, 36, "img_emb.proj.0.bias", "wan2.1_i2v_720p.gguf", "Wan2.1-I2V-14B-720P"),
    ],
)
def test_a_files_base_is_recognised(width, channels, more, name, base):
    shapes = {"patch_embedding.weight": (width, channels, 1, 2, 2), more: (1,)}
    assert family.SPEC.base_of(shapes, name) == f"Wan-AI/{base}-Diffusers"
