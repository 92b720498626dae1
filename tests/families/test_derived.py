"""Models that have no family, against stock diffusers. `make matrix` runs every pipeline of the zoo."""

import functools
import shutil

import av
import diffusers
import numpy as np
import peft
import pytest
import torch
from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING
from safetensors.torch import save_file

import diffloom
from diffloom.families import family_of
from diffloom.families.derived.trial import HollowModel
from diffloom.io.storage import read_json, write_json
from diffloom.media.videos import frames_in
from diffloom.weights.index import index_in
from support import zoo
from support.commands import refusal, succeed
from support.compiling import counting_graphs
from support.marks import exhaustive, matrix
from support.ranks import on_ranks
from support.servers import decoded, serving

CASES = zoo.AUTO | zoo.OTHERS | zoo.HELD_OUT
PROMPT = "a red fox"
SEED = 3
OPTIONS = {
    "ideogram4": {"guidance": 7.0},
    "modular-ideogram4": {"guidance": 7.0},
    "helios-pyramid": {"steps": None},
    "mochi": {"fps": 30},
    "animatediff": {"fps": 8},
    "stable-diffusion-xl-controlnet-union": {"control_mode": [0]},
}
"""What a user must give, or leave out, for some pipelines."""
REFUSED = {"latte": "a trial call failed"}
"""The pipelines that diffloom cannot run, with words from its message."""
STOCK_ARGUMENTS = {name: {"negative_prompt": ""} for name in ("qwenimage", "qwenimage-controlnet")}
"""Without a negative prompt, these stock pipelines ignore their guidance."""
NOT_COMPARED = {"chroma", "z-image-controlnet-inpaint"}
"""Chroma's family fixes the stock mask, and its own tests compare it. The other cannot generate without a mask."""


def sample(*names, among, slow=()):
    others = [(name,) for name in among if name not in (*names, *slow)]
    return pytest.mark.parametrize("name", [*names, *exhaustive(*zip(slow)), *matrix(*others)])


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        zoo.save(CASES[name], path)
        return path

    return folder


def generate(name, folder, output, prompts=PROMPT, **options):
    """Generate with diffloom, and return the pixels of each result as [frames, height, width, channels]."""
    case = CASES[name]
    usual = {"seed": SEED, "steps": 2, "size": "{}x{}".format(*case.size), "frames": case.frames, "format": "png"}
    if control := case.arguments.get("control_image") or case.arguments.get("image"):
        usual["control"] = str(output.with_suffix(".png"))
        (control[0] if isinstance(control, list) else control).save(usual["control"])
    options = usual | OPTIONS.get(name, {}) | {"dtype": "fp32"} | options
    result = diffloom.generate(folder, prompts, output=output, **options)
    return [np.stack(list(frames_in(image.path))).astype(int) for image in result.pictures]


def stock(name, folder, prompt=PROMPT, seed=SEED):
    return zoo.generate_stock(
        CASES[name], zoo.load_stock(CASES[name], folder), prompt, seed, **STOCK_ARGUMENTS.get(name, {})
    )[..., :3]


def assert_same(pixels, reference):
    assert np.abs(np.squeeze(pixels).astype(int) - np.squeeze(reference)).max() <= 2


def test_the_zoo_has_every_current_pipeline_of_the_auto_class():
    current = {
        name for name, cls in AUTO_TEXT2IMAGE_PIPELINES_MAPPING.items() if ".deprecated." not in cls.__module__
    } - {"cascade"}  # It is deprecated where it stands.
    assert len(current - zoo.AUTO.keys()) <= len(current) / 20  # A newer diffusers may have added some.
    assert len((REFUSED.keys() | NOT_COMPARED) & current) <= len(current) / 10


@sample(
    "stable-diffusion-3",
    "modular-ernie-image",
    slow=["kandinsky22", "if", "ltx-video", "hunyuan-pag", "cogview4-control", "ideogram4"],
    among=sorted(CASES.keys() - NOT_COMPARED),
)
def test_a_pipeline_gives_the_stock_result(name, saved, tmp_path):
    if name in REFUSED:
        with pytest.raises(diffloom.InputError, match=REFUSED[name]):
            generate(name, saved(name), tmp_path / "out")
        return
    (pixels,) = generate(name, saved(name), tmp_path / "out")
    assert_same(pixels, stock(name, saved(name)))


def _generate_on_rank(name, folder, output, **options):
    return generate(name, folder, output, [PROMPT, "an owl on a branch at night"], **options)


@sample("hunyuan", slow=["lumina2"], among=sorted(CASES.keys() - REFUSED.keys()))
def test_stages_with_offloading_give_the_stock_result(name, saved, tmp_path):
    if family_of(index_in(saved(name))):
        pytest.skip("its family's own tests split it")
    work = functools.partial(_generate_on_rank, name, saved(name), tmp_path / "out", split="stages=2", offload=True)
    _, second = on_ranks(2, work)[0]
    assert_same(second, stock(name, saved(name), "an owl on a branch at night", SEED + 1))


def _call_loaded(folder, split, seed):
    pipeline = diffloom.load(folder, dtype="fp32", split=split)
    generator = seed and [torch.Generator().manual_seed(seed + index) for index in range(2)]
    output = pipeline([PROMPT] * 2, width=48, height=32, num_inference_steps=2, generator=generator)
    return np.stack(output.images)


def _use_data_parallelism(folder, output):
    return _generate_on_rank("stable-diffusion-3", folder, output, split="data=2"), _call_loaded(folder, "data=2", SEED)


@pytest.mark.exhaustive
def test_data_parallelism_gives_the_stock_result(saved, tmp_path):
    folder = saved("stable-diffusion-3")
    generated, loaded = on_ranks(2, functools.partial(_use_data_parallelism, folder, tmp_path / "out"))[0]
    assert_same(generated[1], stock("stable-diffusion-3", folder, "an owl on a branch at night", SEED + 1))
    assert_same(loaded[1], stock("stable-diffusion-3", folder, seed=SEED + 1))


def write_lora(pipeline, path):
    """Add a LoRA to a stock pipeline's transformer with peft, and save it in diffusers' format."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_v"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, pipeline.transformer)
    weights = peft.get_peft_model_state_dict(pipeline.transformer)
    save_file({f"transformer.{key}": weight for key, weight in weights.items()}, path)
    return pipeline


@sample("pixart-sigma", slow=["modular-ernie-image"], among=["cogview4", "ltx-video", "minimax-h3"])
def test_a_lora_is_merged_or_switched_as_peft_applies_it(name, saved, tmp_path):
    folder = saved(name)
    lora = tmp_path / "style.safetensors"
    with_lora = zoo.generate_stock(CASES[name], write_lora(zoo.load_stock(CASES[name], folder), lora), PROMPT, SEED)
    assert np.abs(with_lora.astype(int) - stock(name, folder)).max() > 2
    assert_same(generate(name, folder, tmp_path / "merged", lora=[lora])[0], with_lora)
    tagged, plain = generate(name, folder, tmp_path / "tags", [f"{PROMPT}<lora:style>", PROMPT], loras=tmp_path)
    assert_same(tagged, with_lora)
    assert_same(plain, stock(name, folder, seed=SEED + 1))
    loaded = diffloom.load(folder, dtype="fp32")
    loaded.load_lora_weights(lora)
    assert type(loaded).__name__ == index_in(folder)["_class_name"]
    assert isinstance(loaded, getattr(diffusers, type(loaded).__name__))
    assert_same(zoo.generate_stock(CASES[name], loaded, PROMPT, SEED), with_lora)


@sample("auraflow", among=["stable-diffusion-3", "kandinsky3", "hidream", "minimax-h3"])
def test_quantizing_changes_the_image_a_little(name, saved, tmp_path):
    (pixels,) = generate(name, saved(name), tmp_path / "out", quantize="int8", quantize_text=True)
    error = np.abs(np.squeeze(pixels) - stock(name, saved(name))).mean()
    other_seed = np.abs(np.squeeze(pixels) - stock(name, saved(name), seed=SEED + 1)).mean()
    assert 0 < error < other_seed / 4


@sample(slow=["pixart-sigma"], among=["stable-diffusion-3", "lumina2", "kandinsky22", "nucleusmoe-image", "sana-pag"])
def test_compiled_blocks_give_the_stock_result(name, saved, tmp_path):
    with counting_graphs() as graphs:
        (pixels,) = generate(name, saved(name), tmp_path / "out", engine="compile")
    assert graphs
    assert_same(pixels, stock(name, saved(name)))


@pytest.mark.exhaustive
def test_minimax_h3_generates_a_video_with_its_sound(saved, tmp_path):
    case = CASES["minimax-h3"]
    folder = saved("minimax-h3")
    words = "generate", folder, PROMPT, "--size", "64x32", "--steps", 2, "--seed", SEED, "--dtype", "fp32"
    (video,) = succeed(*words, "--frames", 120, "-o", tmp_path / "out")["images"]
    state = zoo.stock_output(case, zoo.load_stock(case, folder), PROMPT, SEED)
    with av.open(video["path"]) as container:
        assert container.streams.video[0].frames == video["frames"] == 124
        assert container.streams.audio[0].rate == state.sampling_rate
        samples = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], 1)
    expected = state.audio[0].numpy()
    assert np.corrcoef(samples[:, : expected.shape[1]].ravel(), expected.ravel())[0, 1] > 0.9  # AAC is lossy.
    assert "--frames" in refusal(*words, "--frames", 9, "-o", tmp_path / "short")
    assert "--fps" in refusal(*words, "--fps", 12, "-o", tmp_path / "slow")


def _forbid_large_trials():
    call = HollowModel.call

    def checked(self, arguments, watch):
        assert arguments.get("width", 0) < 8192
        return call(self, arguments, watch)

    HollowModel.call = checked


@pytest.mark.exhaustive
def test_the_server_gives_the_stock_images(saved):
    folder = saved("kandinsky22")  # Its inner pipelines share their schedulers between calls.
    a1111 = {"prompt": PROMPT, "seed": SEED, "steps": 2, "width": 128, "height": 64}
    with serving(folder, "--dtype", "fp32", "--size", "128x64", "--steps", 2, prepare=_forbid_large_trials) as server:
        answer = server.http.post("/v1/images/generations", json={"prompt": PROMPT, "seed": SEED, "n": 3})
        assert server.http.get("/v1/models").status_code == 200
        refused = server.http.post("/v1/images/generations", json={"prompt": PROMPT, "scheduler": "euler"})
        with_sampler = server.http.post("/sdapi/v1/txt2img", json=a1111 | {"sampler_name": "Euler"})
        too_large = server.http.post("/v1/images/generations", json={"prompt": PROMPT, "size": "8192x8192"})
    assert_same(np.asarray(decoded(with_sampler.json()["images"][0])), stock("kandinsky22", folder))
    assert "pixels" in too_large.json()["error"]["message"]
    for index, image in enumerate(answer.json()["data"]):
        assert_same(np.asarray(decoded(image["b64_json"])), stock("kandinsky22", folder, seed=SEED + index))
    assert refused.status_code == 400


def test_it_is_planned_from_its_configs_alone(saved, tmp_path):
    folder = shutil.copytree(saved("pixart-sigma"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    small, large = (diffloom.plan(folder, size=size, dtype="fp32", tflops=1, devices=2) for size in ("32", "1024"))
    assert max(large.peak_bytes) > max(small.peak_bytes)
    splits = [plan["split"] for plan in large.details["plans"]]
    assert {axis for split in splits for axis, degree in split.items() if degree > 1} == {"data", "stages"}


@pytest.mark.exhaustive
def test_shards_and_their_merge_give_the_stock_result(saved, tmp_path):
    name = "modular-ernie-image"
    succeed("shard", saved(name), "--split", "stages=2", "-o", tmp_path / "shards")
    first, _ = on_ranks(2, functools.partial(_generate_on_rank, name, tmp_path / "shards", tmp_path / "out"))[0]
    assert_same(first, stock(name, saved(name)))
    succeed("merge", tmp_path / "shards", "-o", tmp_path / "merged")
    assert_same(stock(name, tmp_path / "merged"), first)


def test_one_line_says_what_it_lacks_and_the_rest_is_refused_by_name(saved, photos, tmp_path, caplog):
    folder = saved("pixart-sigma")
    with caplog.at_level("INFO", "diffloom"):
        generate("pixart-sigma", folder, tmp_path / "out")
    (line,) = (message for message in caplog.messages if "no family" in message)
    assert "training" in line
    assert "tensor" in line
    words = "generate", folder, PROMPT, "-o", tmp_path / "refused"
    for option, value in [("--scheduler", "euler"), ("--step-cache", 0.1), ("--variation", "1:0.5"), ("--hires", 2)]:
        assert option in refusal(*words, option, value)
    assert "use 32x32" in refusal(*words, "--size", 30)
    assert "longer than" in refusal("generate", folder, "fox " * 300, "-o", tmp_path / "refused")
    assert "tensor axis" in refusal("plan", folder, "--split", "tensor=2")
    assert "PixArtSigmaPipeline" in refusal("train", folder, photos, "-o", tmp_path / "run")
    assert not (tmp_path / "refused").exists()


def test_an_image_is_repeated_from_its_record(saved, tmp_path):
    (pixels,) = generate("stable-diffusion-3", saved("stable-diffusion-3"), tmp_path / "out")
    succeed("generate", "--like", tmp_path / "out" / "00000.png", "-o", tmp_path / "again.png")
    assert_same(next(iter(frames_in(tmp_path / "again.png"))), pixels)


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("lcm", ["--steps", 60, "--size", 64], "--steps"),
        ("stable-diffusion-3", ["--size", "4096x64"], "--size"),
        ("stable-diffusion-3", ["--clip-skip", 2], "no family"),
        ("stable-diffusion-3", ["--raw-prompts"], "no family"),
    ],
)
def test_what_the_pipeline_cannot_take_is_refused_before_it_runs(name, words, message, saved, tmp_path):
    assert message in refusal("generate", saved(name), PROMPT, "-o", tmp_path / "out", *words)


def test_a_default_that_fits_only_two_steps_is_left_out(saved, tmp_path):
    case, folder = CASES["sana-sprint"], saved("sana-sprint")
    (pixels,) = generate("sana-sprint", folder, tmp_path / "out", steps=4)
    arguments = {"num_inference_steps": 4, "intermediate_timesteps": None}
    assert_same(pixels, zoo.generate_stock(case, zoo.load_stock(case, folder), PROMPT, SEED, **arguments))


def test_a_class_that_would_read_a_pickle_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved("stable-diffusion-3"), tmp_path / "model")
    shutil.copytree(folder / "text_encoder", folder / "image_encoder")
    index = read_json(folder / "model_index.json")
    write_json(folder / "model_index.json", index | {"image_encoder": ["transformers", "AutoModel"]})
    assert "own class" in refusal("generate", folder, PROMPT, "-o", tmp_path / "out")


def test_values_that_are_not_finite_are_an_error_and_not_a_black_image(saved, tmp_path):
    with pytest.raises(diffloom.DiffloomError, match="not finite"):
        generate("pixart-sigma", saved("pixart-sigma"), tmp_path / "out", guidance=1e38)


@pytest.mark.parametrize(
    ("name", "file", "changes"),
    [
        ("pixart-sigma", "model_index.json", {"_class_name": ["custom", "Custom"]}),
        ("pixart-sigma", "model_index.json", {"transformer": ["custom", "Custom"]}),
        ("modular-ernie-image", "modular_model_index.json", {"_blocks_class_name": "Custom"}),
    ],
)
def test_code_in_a_models_folder_never_runs(name, file, changes, saved, tmp_path):
    folder = shutil.copytree(saved(name), tmp_path / "model")
    for place in (folder, folder / "transformer"):
        (place / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    write_json(folder / "config.json", {"auto_map": {"ModularPipelineBlocks": "custom.Custom"}})
    write_json(folder / file, read_json(folder / file) | changes)
    assert "never run" in refusal("generate", folder, PROMPT, "-o", tmp_path / "out")
    assert not (tmp_path / "ran").exists()
