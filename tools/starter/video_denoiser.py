"""Training the video starter's denoiser.

Wan knows only how far apart two tokens are, and never where one is. A large model finds that out from the noise by
itself. This one is given heads that can see the video's edges, and a second loss for each token's place. So it is not
trained by `diffloom train`.
"""

import itertools
import math

import diffusers
import torch
import torch.nn.functional as F
from muon import Muon
from tqdm import trange

from diffloom.families.wan.transformer import TEXT_TOKENS

STEPS, BATCH_SIZE, LR = 2400, 24, 6e-3
_HEADS, _HEAD_WIDTH = 8, 16
_FASTEST_PAIRS = 0, 4, 6
"""Of a head's pairs of channels, those that rope turns by one radian for each frame, row and column."""
_SHIFT, _CAPTION_DROPOUT = 4, 0.08


class _PaddedAttention:
    """The padding's 500 tokens are all alike, so the last token stands for them, with their whole weight."""

    def __call__(self, attn, states, text, mask, rope):
        projected = attn.norm_q(attn.to_q(states)), attn.norm_k(attn.to_k(text)), attn.to_v(text)
        weights = F.pad(states.new_full((1, 1), math.log(TEXT_TOKENS - text.shape[1] + 1)), (text.shape[1] - 1, 0))
        mixed = F.scaled_dot_product_attention(
            *(each.unflatten(2, (attn.heads, -1)).transpose(1, 2) for each in projected), weights
        )
        return attn.to_out[0](mixed.transpose(1, 2).flatten(2))


def _look_at_neighbours(attention):
    """Turn six heads to the six neighbours. At an edge such a head finds the token itself, which shows the edge."""
    queries, keys = (each.bias.zero_().view(_HEADS, -1, 2) for each in (attention.to_q, attention.to_k))
    queries[:, _FASTEST_PAIRS, 0] = keys[:, _FASTEST_PAIRS, 0] = 30
    for head, (pair, step) in enumerate(itertools.product(_FASTEST_PAIRS, (-1, 1))):
        queries[head, pair] = 30 * torch.tensor([math.cos(step), math.sin(step)])
    for norm in (attention.norm_q, attention.norm_k):
        norm.weight.fill_(3.7)


@torch.no_grad()
def _untrained(channels, text_width):
    network = diffusers.WanTransformer3DModel(
        patch_size=(1, 1, 1),
        in_channels=channels,
        out_channels=channels,
        num_layers=6,
        num_attention_heads=_HEADS,
        attention_head_dim=_HEAD_WIDTH,
        ffn_dim=384,
        text_dim=text_width,
        freq_dim=64,
        rope_max_seq_len=256,
    )
    network.condition_embedder.time_proj.weight.zero_()
    for block in network.blocks:
        block.scale_shift_table[0, (2, 5)] = 1  # The gates start open.
        for norm in (block.attn2.norm_q, block.attn2.norm_k):  # A word must stand out among the padding.
            norm.weight.fill_(2)
    for block in network.blocks[:2]:
        _look_at_neighbours(block.attn1)
    return network


def train_denoiser(latents, texts, blank):
    """`texts` has the states of each video's caption, and `blank` those of no caption. All end in some padding."""
    torch.manual_seed(0)
    network, grid, seen = _untrained(latents.shape[1], texts.shape[2]), latents.shape[2:], []
    for block in network.blocks:
        block.attn2.set_processor(_PaddedAttention())
    network.blocks[1].register_forward_hook(lambda block, inputs, states: seen.append(states))
    probe = torch.nn.Linear(_HEADS * _HEAD_WIDTH, sum(grid))
    places = torch.cartesian_prod(*map(torch.arange, grid)).repeat(BATCH_SIZE, 1).T
    optimizer = Muon([*network.parameters(), *probe.parameters()], LR, weight_decay=0.02)
    for step in (bar := trange(STEPS, desc="denoiser", mininterval=20)):
        optimizer.param_groups[0]["lr"] = LR * min((step + 1) / 30, 1 - step / STEPS)
        chosen = torch.randint(len(latents), (BATCH_SIZE,))
        clean, text = latents[chosen], texts[chosen]
        text[torch.rand(BATCH_SIZE) < _CAPTION_DROPOUT] = blank
        # The subject and its path are settled while the noise is still high.
        levels, noise = torch.sigmoid(1.2 * torch.randn(BATCH_SIZE) + math.log(_SHIFT)), torch.randn_like(clean)
        prediction = network(clean.lerp(noise, levels.view(-1, 1, 1, 1, 1)), 1000 * levels, text).sample
        guesses = probe(F.layer_norm(seen.pop().flatten(0, 1), probe.weight.shape[1:])).split(list(grid), 1)
        error, lost = F.mse_loss(prediction, noise - clean), sum(map(F.cross_entropy, guesses, places))
        (error + 0.1 * lost).backward()
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix_str(f"loss {error.item():.3f}, for places {lost.item():.3f}", refresh=False)
    stock = _untrained(latents.shape[1], texts.shape[2])
    stock.load_state_dict(network.state_dict())
    return stock
