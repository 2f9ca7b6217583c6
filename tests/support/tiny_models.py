"""Untrained models of a few thousand weights, and simulated texts and images for them."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

TOPICS = {"heart": "pulse chest valve", "lung": "cough breath wheeze", "skin": "rash itch mole"}
FILLER = ["the", "patient", "has", "a", "and", "with"]
WORDS = ["[PAD]", "[UNK]", "[END]", *FILLER, *" ".join(TOPICS.values()).split()]
COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}
# The share of each class at each of three sites.
SKEW = np.array([[6, 1, 1], [1, 6, 1], [1, 1, 6]]) / 8
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def _tokenizer(**special):
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="[UNK]", **special
    )


def save_models(folder):
    """Saves `bert`, `gpt` and `vit` there."""
    torch.manual_seed(0)
    text = {"vocab_size": len(WORDS), "max_position_embeddings": 16, "initializer_range": 0.2}
    bert = transformers.BertConfig(**SIZES, **text, intermediate_size=32)
    transformers.BertModel(bert).save_pretrained(folder / "bert")
    _tokenizer(pad_token="[PAD]").save_pretrained(folder / "bert")
    gpt = transformers.GPT2Config(**SIZES, **text, bos_token_id=2, eos_token_id=2)
    transformers.GPT2LMHeadModel(gpt).save_pretrained(folder / "gpt")
    _tokenizer(eos_token="[END]").save_pretrained(folder / "gpt")
    vit = transformers.ViTConfig(**SIZES, intermediate_size=32, image_size=8, patch_size=4)
    transformers.ViTModel(vit, add_pooling_layer=False).save_pretrained(folder / "vit")
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(
        folder / "vit"
    )


def notes(site, count=40):
    rng = np.random.default_rng(site)
    for topic in rng.permutation(np.repeat(list(TOPICS), (SKEW[site] * count).astype(int))):
        words = [*rng.choice(TOPICS[topic].split(), 3), *FILLER[: rng.integers(2, 7)]]
        yield {"text": " ".join(words), "label": str(topic)}


def save_data(folder):
    """Saves `notes0.jsonl` and `images0` there, and the same for sites 1 and 2."""
    for site in range(3):
        lines = "".join(f"{json.dumps(note)}\n" for note in notes(site))
        (folder / f"notes{site}.jsonl").write_text(lines)
        rng = np.random.default_rng(site)
        for (name, colour), share in zip(COLOURS.items(), SKEW[site], strict=True):
            (place := folder / f"images{site}" / name).mkdir(parents=True)
            for number in range(int(share * 24)):
                pixels = np.clip(rng.normal(colour, 30, (10, 12, 3)), 0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(place / f"{number}.{'png' if number % 2 else 'JPG'}")
        (folder / f"images{site}/README.md").write_text("Simulated images of one colour each.")
