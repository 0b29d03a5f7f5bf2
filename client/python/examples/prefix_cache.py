"""Keeps a language model's KV cache in rdmakv. Run it twice: the second run restores the prefix.

python prefix_cache.py [PROMPT]

It needs PyTorch, Transformers 5 and a server at $RDMAKV_URL, or else on this machine.
"""

import hashlib
import importlib
import sys
from typing import Any

import rdmakv

torch = importlib.import_module("torch")
transformers = importlib.import_module("transformers")

MODEL = "distilbert/distilgpt2"
BLOCK = 16  # tokens under one key
PROMPT = "The quick brown fox jumps over the lazy dog. " * 12 + "The quick brown"


def block_keys(tokens: list[int]) -> list[str]:
    """A block's key covers every token up to its end. The last token is always left to compute."""
    digest = hashlib.sha256()
    keys = []
    for end in range(BLOCK, len(tokens), BLOCK):
        digest.update(repr(tokens[end - BLOCK : end]).encode())
        keys.append(f"{MODEL}/{digest.hexdigest()}")
    return keys


def span(layers: list[tuple[Any, Any]], start: int, stop: int) -> list[tuple[Any, Any]]:
    """Views of each layer's keys and values, for a range of blocks."""
    tokens = slice(start * BLOCK, stop * BLOCK)
    return [(k[:, :, tokens], v[:, :, tokens]) for k, v in layers]


def restore(client: rdmakv.Client, model: Any, keys: list[str]) -> tuple[Any, int]:
    """A cache with the leading blocks that the server has, and their number."""
    config = model.config
    shape = (config.n_layer, 2, 1, config.n_head, len(keys) * BLOCK, config.n_embd // config.n_head)
    layers = list(torch.empty(shape, dtype=model.dtype))
    hits = client.get_leading_tensors_into(keys, [span(layers, i, i + 1) for i in range(len(keys))])
    return transformers.DynamicCache(span(layers, 0, hits) if hits else None), hits


def save(client: rdmakv.Client, cache: Any, keys: list[str], start: int) -> None:
    layers = [(layer.keys, layer.values) for layer in cache.layers]
    blocks = [span(layers, i, i + 1) for i in range(start, len(keys))]
    client.put_tensors(keys[start:], blocks, ttl=3600, if_absent=True)


def main(prompt: str = PROMPT) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = tokenizer.encode(prompt)
    keys = block_keys(tokens)
    prefix = len(keys) * BLOCK
    with rdmakv.Client() as client, torch.inference_mode():
        cache, hits = restore(client, model, keys)
        if hits < len(keys):
            model(torch.tensor([tokens[hits * BLOCK : prefix]]), past_key_values=cache)
            save(client, cache, keys, hits)
        logits = model(torch.tensor([tokens[prefix:]]), past_key_values=cache).logits[0, -1]
    print(f"restored: {hits * BLOCK} of {len(tokens)} tokens")
    print(f"next token: {tokenizer.decode(logits.argmax())!r}")
    print(f"its logit: {logits.max():.4f}")
    print(f"SHA-256 of all logits: {hashlib.sha256(logits.numpy().tobytes()).hexdigest()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
