"""Tokenizes a text, and detokenizes token ids."""

from playground.engine.job import Job, Work
from playground.models.registry import ModelRegistry
from playground.protocol.errors import BadRequest, attribute_errors_to
from playground.protocol.options import DetokenizeOptions, TokenizeOptions
from playground.protocol.replies import Detokenized, Tokenized
from playground.tasks import memory
from playground.tasks.task import Task
from playground.tokenization.detokenizer import decode_tokens


class Tokenize(Task[TokenizeOptions]):
    def __init__(self, registry: ModelRegistry, options: TokenizeOptions) -> None:
        super().__init__(registry, options)
        registry.limits.check("prompt", len(options.text), param="text")
        with attribute_errors_to("model"):
            tokenizer = registry.get_model(options.model or registry.default_model.name).tokenizer
        ids = tokenizer.encode(options.text)
        self._reply = Tokenized(ids, [tokenizer.pieces[token_id] for token_id in ids])
        self.charge_memory(memory.estimate_text_bytes(len(options.text), len(ids)))

    def run(self, job: Job) -> Work[Tokenized]:
        yield from ()
        return self._reply


class Detokenize(Task[DetokenizeOptions]):
    def __init__(self, registry: ModelRegistry, options: DetokenizeOptions) -> None:
        super().__init__(registry, options)
        registry.limits.check("tokens", len(options.ids), param="ids")
        with attribute_errors_to("model"):
            tokenizer = registry.get_model(options.model or registry.default_model.name).tokenizer
        if max(options.ids, default=0) >= len(tokenizer.pieces):
            raise BadRequest.for_option("ids", f"the last token id is {len(tokenizer.pieces) - 1}.")
        self._reply = Detokenized("".join(decode_tokens(tokenizer, options.ids)))
        self.charge_memory(memory.estimate_text_bytes(len(self._reply.text), len(options.ids)))

    def run(self, job: Job) -> Work[Detokenized]:
        yield from ()
        return self._reply
