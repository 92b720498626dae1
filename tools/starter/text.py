"""The starters' text side: whole words, each with a fixed vector. The denoiser learns what they mean."""

import tokenizers
import torch
import transformers

_SPECIAL = {"pad_token": "<pad>", "bos_token": "<bos>", "unk_token": "<unk>"}
_FILLERS = ["a", "an", "the", "on", "in", "at", "of", "background", ",", "."]


class Vocabulary:
    """Each of `kinds` is a list of words that stand in for each other, such as the colours."""

    def __init__(self, kinds, width, fillers=()):
        self._kinds, self.width = kinds, width
        self._words = [*_SPECIAL.values(), *_FILLERS, *fillers, *(word for kind in kinds for word in kind)]

    def tokenizer(self):
        numbers = {word: number for number, word in enumerate(self._words)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<unk>"))
        words.normalizer = tokenizers.normalizers.Lowercase()
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        words.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
        return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **_SPECIAL)

    def gemma(self):
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
        sizes |= {"vocab_size": len(self._words), "hidden_size": self.width, "intermediate_size": 8}
        return self._as_table(transformers.Gemma2Model(transformers.Gemma2Config(**sizes)))

    def umt5(self):
        sizes = {"vocab_size": len(self._words), "d_model": self.width, "d_kv": 4, "d_ff": 8}
        network = self._as_table(
            transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes, num_layers=1, num_heads=2))
        )
        network.encoder.final_layer_norm.weight.data.fill_(1)
        return network

    @torch.no_grad()
    def _as_table(self, network):
        """Make the one layer add nothing. Every word without a meaning, known or not, has the same vector."""
        for weight in network.parameters():
            weight.zero_()
        noise = torch.randn(self.width, self.width, generator=torch.Generator().manual_seed(0))
        directions, table = iter(torch.linalg.qr(noise).Q.T), network.get_input_embeddings().weight
        table[:] = next(directions)
        for kind in self._kinds:
            shared = 0.5 * next(directions)  # It lets attention find a word by its kind.
            for word in kind:
                table[self._words.index(word)] = shared + next(directions)
        return network
