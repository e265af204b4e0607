"""Two `transformers` models that differ in one thing: Qwen3 normalises its queries and keys."""

from typing import Literal

from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM


def build(
    vocab_size: int,
    seq_len: int,
    width: int,
    depth: int,
    heads: int,
    family: Literal["llama", "qwen3"] = "llama",
) -> nn.Module:
    config = AutoConfig.for_model(
        family,
        vocab_size=vocab_size,
        max_position_embeddings=seq_len,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=width // heads,
        use_cache=False,
    )
    return AutoModelForCausalLM.from_config(config)
