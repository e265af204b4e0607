"""A small Mixtral. repro trains on its balancing loss at that weight, and probes its routers."""

from torch import nn
from transformers import MixtralConfig, MixtralForCausalLM


def build(
    vocab_size: int,
    seq_len: int,
    width: int,
    depth: int,
    heads: int,
    experts: int = 8,
    balancing: float = 0.01,
) -> nn.Module:
    config = MixtralConfig(
        vocab_size=vocab_size,
        max_position_embeddings=seq_len,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        num_local_experts=experts,
        num_experts_per_tok=2,
        router_aux_loss_coef=balancing,
        use_cache=False,
    )
    return MixtralForCausalLM(config)
