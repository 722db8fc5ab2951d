"""Runs a small model of Llama's shape with NumPy, so that the example needs no PyTorch."""

import json
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes  # noqa: F401  It teaches NumPy the weights' type, bfloat16.
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Array = NDArray[np.float32]
_FILES = ["config.json", "tokenizer.json", "model.safetensors"]


class Model:
    def __init__(self, name: str) -> None:
        """`name` is a folder, or a model at Hugging Face."""
        is_local = Path(name).is_dir()
        folder = Path(name if is_local else snapshot_download(name, allow_patterns=_FILES))
        self.config = json.loads((folder / "config.json").read_text())
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        stored = load_file(folder / "model.safetensors")
        self._weights = {key: value.astype(np.float32) for key, value in stored.items()}
        self._head_width = self.config["hidden_size"] // self.config["num_attention_heads"]

    def sample(self, tokens: list[int], temperature: float) -> Iterator[int]:
        """The tokens that follow, until the model ends its turn."""
        random, seen, past = np.random.default_rng(), 0, {}
        while True:
            logits = self._logits(tokens, seen, past)
            token = int(np.argmax(logits + temperature * random.gumbel(size=logits.shape)))
            if token == self.config["eos_token_id"]:
                return
            yield token
            seen, tokens = seen + len(tokens), [token]

    def _logits(self, tokens: list[int], seen: int, past: dict[str, Array]) -> Array:
        embedding = self._weights["model.embed_tokens.weight"]
        state, places = embedding[tokens], np.arange(seen, seen + len(tokens))
        for number in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            normed = self._norm(state, f"{layer}.input_layernorm")
            state = state + self._attend(normed, f"{layer}.self_attn", places, past)
            normed = self._norm(state, f"{layer}.post_attention_layernorm")
            gate, up = (self._project(normed, f"{layer}.mlp.{n}_proj") for n in ("gate", "up"))
            gated = gate * (1 + np.tanh(gate / 2)) / 2 * up
            state = state + self._project(gated, f"{layer}.mlp.down_proj")
        return self._weights.get("lm_head.weight", embedding) @ self._norm(state[-1], "model.norm")

    def _attend(self, state: Array, name: str, places: NDArray, past: dict[str, Array]) -> Array:
        width, shared = self._head_width, self.config["num_key_value_heads"]
        # Each is by group of heads, head within the group, place, and feature.
        query, key, value = (
            self._project(state, f"{name}.{part}_proj")
            .reshape(len(state), shared, -1, width)
            .transpose(1, 2, 0, 3)
            for part in "qkv"
        )
        new = np.stack([self._rotate(key, places), value])
        past[name] = np.concatenate([past[name], new], axis=-2) if name in past else new
        keys, values = past[name]
        scores = self._rotate(query, places) @ keys.swapaxes(-1, -2) / width**0.5
        scores[..., np.arange(keys.shape[-2]) > places[:, None]] = -np.inf
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares / shares.sum(axis=-1, keepdims=True) @ values
        return self._project(mixed.transpose(2, 0, 1, 3).reshape(state.shape), f"{name}.o_proj")

    def _rotate(self, heads: Array, places: NDArray) -> Array:
        half = self._head_width // 2
        angles = np.outer(places, self.config["rope_theta"] ** (-np.arange(half) / half))
        turned = (heads[..., :half] + 1j * heads[..., half:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1).astype(np.float32)

    def _project(self, state: Array, name: str) -> Array:
        return state @ self._weights[f"{name}.weight"].T

    def _norm(self, state: Array, name: str) -> Array:
        power = np.mean(state**2, axis=-1, keepdims=True) + self.config["rms_norm_eps"]
        return state / np.sqrt(power) * self._weights[f"{name}.weight"]
