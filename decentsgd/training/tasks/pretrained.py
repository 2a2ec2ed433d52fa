"""A causal language model from the Hugging Face hub, or from a folder that `save_pretrained` wrote."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from decentsgd.errors import InputError
from decentsgd.models.catalog import TEXT_NAMES


class Pretrained:
    def __init__(self, name: str, context: int = 1) -> None:
        self._name = name
        try:
            import transformers
        except ImportError:
            raise InputError(
                f"--model {name} is none of {', '.join(TEXT_NAMES)}, and a Hugging Face model "
                "needs the transformers package: pip install transformers"
            ) from None
        transformers.logging.disable_progress_bar()  # every rank would draw one
        with self._explained():
            self._config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
        self.vocabulary: int = self._config.get_text_config().vocab_size
        if context > (longest := getattr(self._config, "max_position_embeddings", context)):
            raise InputError(
                f"{name} takes at most {longest} tokens; give --task-option context={longest} or less"
            )

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with self._explained():
            return AutoTokenizer.from_pretrained(self._name)

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def build(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        with self._explained():
            model: nn.Module = AutoModelForCausalLM.from_pretrained(self._name, config=self._config)
        return model.to(torch.float32).train()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise InputError(
                f"--model {self._name} is none of {', '.join(TEXT_NAMES)}, and does not load "
                f"as a Hugging Face causal model: {str(error).splitlines()[0]}"
            ) from error
