"""Decoder-only transformers (Radford et al. 2019), from one that trains on a CPU to GPT-2."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from decentsgd.errors import InputError


def gpt(shape: tuple[int], classes: int, layers: int = 2, width: int = 64, heads: int = 4) -> nn.Sequential:
    """Maps (batch, tokens) integers to (batch, tokens, classes) scores for each token's successor.

    `shape` is (context,), the most tokens that it reads at once. Layers start as torch initialises them.
    """
    return nn.Sequential(
        Embedding(classes, shape[0], width),
        *(Block(width, heads) for _ in range(layers)),
        nn.LayerNorm(width),
        nn.Linear(width, classes),
    )


def gpt_wide(
    shape: tuple[int], classes: int, layers: int = 4, width: int = 256, heads: int = 4
) -> nn.Sequential:
    return gpt(shape, classes, layers, width, heads)


def gpt_124m(
    shape: tuple[int], classes: int, layers: int = 12, width: int = 768, heads: int = 12
) -> nn.Sequential:
    """GPT-2, with its initialisation and with the tokens' table as its output layer, but the exact GELU."""
    tables, output = Tables(classes, shape[0], width), nn.Linear(width, classes, bias=False)
    output.weight = tables.tokens.weight
    model = nn.Sequential(tables, *(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width), output)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            adds_to_stream = name.endswith(("project.weight", "contract.weight"))
            nn.init.normal_(parameter, std=0.02 / (2 * layers) ** 0.5 if adds_to_stream else 0.02)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
    return model


class Embedding(nn.Module):
    """A token's learned vector plus that of its position."""

    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return _embed(tokens, self.tokens, self.positions)


class Tables(nn.Module):
    """The same in `nn.Embedding` layers, which the mean and Muon know to treat as tables."""

    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return _embed(tokens, self.tokens.weight, self.positions.weight)


def _embed(tokens: Tensor, vectors: Tensor, positions: Tensor) -> Tensor:
    length, context = tokens.shape[1], positions.shape[0]
    if length > context:
        raise InputError(f"the model was built for {context} tokens but got {length}; pass the last ones")
    return functional.embedding(tokens, vectors) + positions[:length]


class Block(nn.Module):
    """Causal self-attention and a perceptron, each on a normalised copy of the stream that it adds to."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        if width % heads:
            raise InputError(
                f"a width of {width} cannot be shared by {heads} heads; choose heads that divide it"
            )
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.perceptron_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)

    def forward(self, stream: Tensor) -> Tensor:
        batch, length, width = stream.shape
        x = stream.reshape(batch * length, width)  # On rows, a linear layer is one operation and not three.
        heads = self.query_key_value(self.attention_norm(x)).view(
            batch, length, 3, self.heads, width // self.heads
        )
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        heard = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(heard.transpose(1, 2).reshape_as(x))
        x = x + self.contract(functional.gelu(self.expand(self.perceptron_norm(x))))
        return x.view_as(stream)
