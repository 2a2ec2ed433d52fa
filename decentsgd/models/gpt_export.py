"""A built-in GPT as transformers' `GPT2LMHeadModel`, with the same scores."""

from typing import Any

import torch
from torch import nn

from decentsgd.models.gpt import Tables

#: A block's layers, and what transformers calls them.
_LAYERS = {
    "attention_norm": "ln_1",
    "query_key_value": "attn.c_attn",
    "project": "attn.c_proj",
    "perceptron_norm": "ln_2",
    "expand": "mlp.c_fc",
    "contract": "mlp.c_proj",
}
_END_OF_TEXT = 50_256  # in GPT-2's vocabulary, which is often padded to 50,304


@torch.no_grad()
def as_gpt2(model: nn.Sequential) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    layers: list[Any] = list(model)
    embedding, *blocks, norm, output = layers
    tokens, positions = embedding.parameters()
    tied = isinstance(embedding, Tables)
    head, scale, shift = output.weight, norm.weight, norm.bias
    if not tied:
        # GPT-2's output layer has no bias. A normalised vector sums to zero, so once the last norm only adds
        # 1 to it, a row's sum acts as that row's bias.
        scaled, bias = head.double() * scale, head.double() @ shift.double() + output.bias
        head = scaled - scaled.mean(1, keepdim=True) + bias[:, None] / len(scale)
        scale, shift = torch.ones_like(scale), torch.ones_like(shift)
    state = {"wte.weight": tokens, "wpe.weight": positions, "ln_f.weight": scale, "ln_f.bias": shift}
    for number, block in enumerate(blocks):
        for ours, theirs in _LAYERS.items():  # its linear layers hold their weights transposed
            for kind, parameter in getattr(block, ours).named_parameters():
                state[f"h.{number}.{theirs}.{kind}"] = parameter.t()

    end = _END_OF_TEXT if _END_OF_TEXT < len(tokens) <= 50_304 else None
    settings: dict[str, Any] = {
        "vocab_size": len(tokens),
        "n_positions": len(positions),
        "n_embd": len(scale),
        "n_layer": len(blocks),
        "n_head": blocks[0].heads,
        "activation_function": "gelu",
        "tie_word_embeddings": tied,
    }
    settings |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    result = GPT2LMHeadModel(GPT2Config(bos_token_id=end, eos_token_id=end, **settings))
    result.transformer.load_state_dict(state)
    result.lm_head.weight.copy_(head)
    return result.eval()
