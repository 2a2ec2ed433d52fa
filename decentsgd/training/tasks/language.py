"""Next-token prediction: a GPT or a Hugging Face causal model, on text or on files of tokens."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from decentsgd import data, models
from decentsgd.data import tokens
from decentsgd.data.across_ranks import Gather, agreed
from decentsgd.errors import InputError
from decentsgd.factories import is_factory
from decentsgd.training.tasks.pretrained import Pretrained
from decentsgd.training.tasks.workload import BuiltIn


class Language(BuiltIn):
    """`context` is the number of tokens in an example. The loss is in nats a token."""

    def __init__(
        self,
        model: str,
        dataset: str,
        gather: Gather,
        ranks: int,
        context: int = 64,
        layers: int | None = None,
        width: int | None = None,
        heads: int | None = None,
        vocab: int | None = None,
        token_bytes: int | None = None,
        test_tokens: int | None = None,
    ) -> None:
        self._model, self._size = model, counts(layers=layers, width=width, heads=heads)
        of_files = counts(vocab=vocab, token_bytes=token_bytes, test_tokens=test_tokens)
        if not counts(context=context):
            raise InputError("context must be a whole number of tokens, not None")
        hub = None
        if not is_factory(model) and model.lower() not in map(str.lower, models.NAMES):
            for name in counts(vocab=vocab) | self._size:
                raise InputError(f"the option {name} has no effect on a Hugging Face model; leave it out")
            hub = agreed(lambda: Pretrained(model, context), gather)
        self._hub = hub

        have_tokens = gather(agreed(lambda: bool(tokens.token_paths(dataset)), gather))
        if any(have_tokens.values()):
            stages, vocab = max(1, len(have_tokens) // ranks), hub.vocabulary if hub else vocab
            self.data = tokens.load_tokens(dataset, context, vocab, token_bytes, test_tokens, stages, gather)
            return
        reading = (hub.tokenize, hub.vocabulary) if hub else ()
        self.data = agreed(lambda: data.load_text(dataset, context, *reading), gather)
        for name in of_files:
            raise InputError(
                f"the option {name} is for .bin and .npy files, and {dataset} is text; leave it out"
            )

    def build_model(self) -> nn.Module:
        if self._hub is not None:
            return self._hub.build()
        return models.build(self._model, self.data.shape, self.data.classes, text=True, **self._size)

    def check(self, output: Any) -> None:
        scores, wanted = _scores(output), (*self.data.shape, self.data.classes)
        if not isinstance(scores, Tensor) or scores.ndim != 3 or scores.shape[2] < wanted[1]:
            found = tuple(scores.shape) if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise InputError(f"it returns {found}, not scores of the shape (batch, {wanted[0]}, {wanted[1]})")

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return cross_entropy(_scores(output).flatten(0, 1), target.flatten())

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 700))}


def _scores(output: Any) -> Any:
    return getattr(output, "logits", output)


def counts(**options: Any) -> dict[str, Any]:
    """Those that are given, once they are known to be counts."""
    for name, value in options.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
            raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
    return {name: value for name, value in options.items() if value is not None}
