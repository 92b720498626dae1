"""The combinations of settings that cannot work, whatever the model and the objective."""

import re

from diffloom.errors import InputError
from diffloom.training.sections import Lora
from diffloom.training.settings import Settings

_FOR_FULL_FINE_TUNES = ("text_encoder", "text_encoder_lr", "lrs")
"""The `lora.*` settings that also apply to `method=full`."""


def refuse_conflicts(settings: Settings) -> None:
    """Raise an `InputError` for the first combination of settings that cannot work."""
    lora = settings.lora
    changed = {name for name, default in Lora() if getattr(lora, name) != default}
    rules = (
        (
            settings.offload and not settings.trains_adapter,
            "offload moves frozen blocks, and so needs an adapter, such as method=lora",
        ),
        (settings.offload and settings.parallel != "ddp", "offloaded weights cannot be sharded; use parallel=ddp"),
        (
            settings.offload and settings.gradient_checkpointing is False,
            "offload fetches each block again to recompute it; set gradient_checkpointing=true",
        ),
        (
            settings.engine == "compile" and settings.parallel == "zero3",
            "parallel=zero3 works through hooks that cannot be compiled; use parallel=fsdp",
        ),
        (
            settings.engine == "compile" and settings.deterministic,
            "the compiler chooses kernels by timing them, which is not deterministic; set engine=eager",
        ),
        (settings.method == "scratch" and changed, "method=scratch takes no lora.* settings; leave them out"),
        (
            settings.method == "full" and changed - {*_FOR_FULL_FINE_TUNES},
            f"method=full takes no lora.* settings but {', '.join(_FOR_FULL_FINE_TUNES)}; leave out the others",
        ),
        (
            settings.quantize and not settings.may_quantize,
            "quantize freezes the base weights, and so needs method=lora, lokr or loha",
        ),
        (
            settings.fast and not settings.keeps_packed,
            "fast=true holds the frozen weights in 8 bits, and so needs method=lora, lokr or loha, and parallel=ddp",
        ),
        (
            settings.fast and settings.quantize == "nf4",
            "fast=true multiplies in 8 bits, and quantize=nf4 stores weights in 4; leave out one of the two",
        ),
        (
            not re.fullmatch(r"last|best|\d{1,10}", settings.publish.step),
            "publish.step should be last, best or a number",
        ),
        (
            settings.publish.step != "last" and not settings.trains_adapter,
            "publish.step chooses among adapters, and this method trains none; leave out publish.step",
        ),
        (
            settings.publish.step == "best" and not (settings.validation.count or settings.validation.share),
            "publish.step=best needs validation.count",
        ),
        (lora.fused and settings.method != "lora", "lora.fused needs method=lora"),
        (
            lora.fused and settings.parallel == "zero3",
            "parallel=zero3 fetches each layer's weights alone, but lora.fused shares them; use parallel=fsdp",
        ),
        (
            settings.follows.clips_each_network and lora.text_encoder and settings.parallel.startswith("zero"),
            f"{settings.conventions} clips each network's gradients separately, which DeepSpeed cannot do; "
            "use parallel=fsdp",
        ),
        (lora.factor and settings.method != "lokr", "lora.factor needs method=lokr"),
        (
            lora.init and settings.method in ("lokr", "loha"),
            f"method={settings.method} cannot start from lora.init; leave out lora.init",
        ),
        (
            settings.method != "lora" and lora.has_dropout,
            "lora.dropout, lora.rank_dropout and lora.module_dropout need method=lora",
        ),
        (settings.method == "dora" and lora.max_norm, "a DoRA learns its own norms; leave out lora.max_norm"),
        (lora.max_norm and settings.parallel != "ddp", "lora.max_norm needs whole weights; use parallel=ddp"),
        (
            lora.up_lr_ratio != 1 and settings.method not in ("lora", "dora"),
            "lora.up_lr_ratio needs method=lora or dora",
        ),
        (
            lora.text_encoder_targets is not None and not lora.text_encoder,
            "lora.text_encoder_targets needs lora.text_encoder=true",
        ),
        (settings.resolution == [], "resolution is an empty list; give sizes, as in resolution=[512,768]"),
        (
            settings.schedule.cycles > 1 and not settings.schedule.name.startswith("cosine"),
            "schedule.cycles needs schedule.name=cosine_with_restarts or cosine",
        ),
        (
            settings.schedule.length and settings.schedule.name != "cosine",
            "schedule.length needs schedule.name=cosine",
        ),
        (
            settings.batch_size % (settings.data.bucket_batch or 1),
            f"batch_size={settings.batch_size} is not a multiple of data.bucket_batch={settings.data.bucket_batch}; "
            "change one of them, or set data.bucket_batch=null",
        ),
        (
            lora.text_encoder_lr is not None and not lora.text_encoder,
            "lora.text_encoder_lr needs lora.text_encoder=true",
        ),
        (
            settings.data.keep_tags and not settings.data.varies_tags,
            "data.keep_tags needs data.shuffle_tags=true or data.tag_dropout",
        ),
        (
            settings.publish.base_model and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", settings.publish.base_model),
            "publish.base_model should be a Hub id, such as owner/name",
        ),
        (settings.quantize and settings.parallel != "ddp", "quantized weights cannot be sharded; use parallel=ddp"),
        (lora.targets == [], "lora.targets is empty; name some layers, such as [to_q,to_v]"),
        (
            (settings.sample.every or settings.sample.every_epochs) and not settings.sample.prompts,
            "sample.every needs sample.prompts",
        ),
        (
            settings.data.references and settings.prior.data,
            "the images of prior.data have no references; leave out prior.data or data.references",
        ),
        (
            settings.helper_adapter and settings.method == "scratch",
            "helper_adapter adapts trained weights, which method=scratch does not start from; leave out helper_adapter",
        ),
        (settings.prior.prompt is not None and not settings.prior.data, "prior.prompt needs a folder in prior.data"),
    )
    for is_wrong, message in rules:
        if is_wrong:
            raise InputError(message)
