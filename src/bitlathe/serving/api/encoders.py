"""`/v1/embeddings` and `/v1/rerank`."""

import base64
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from torch import Tensor
from torch.nn.functional import normalize

from bitlathe.integrations.pretrained import Pretrained
from bitlathe.integrations.source import Source
from bitlathe.serving.api import schemas
from bitlathe.serving.api.requests import Handler, Refusal, Service, Worker, too_long

_BATCH_TOKENS = 4096  # with padding

Encoding = dict[str, list[int]]
# From the model's output and the mask, a row for each text.
Finish = Callable[[Any, Tensor], Tensor]

# sentence-transformers' ways of pooling `[texts, tokens, width]` that are padded on the right.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, _: states[:, 0],
    "mean": lambda states, mask: (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "max": lambda states, mask: states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "lasttoken": lambda states, mask: states[torch.arange(len(mask)), mask.sum(1) - 1],
}


class _Encoder:
    def __init__(self, subject: Pretrained, service: Service, finish: Finish) -> None:
        self._model, self._tokenizer, self._finish = subject.model, subject.tokenizer, finish
        self._service, self._worker = service, Worker(service)
        self._context = min(
            subject.at_most_context(service.context), self._tokenizer.model_max_length
        )

    def _warm_up(self, encoding: Encoding) -> None:
        """One text and several need a graph each, and so does skipping padding."""
        first = {name: ids[:1] for name, ids in encoding.items()}
        with torch.no_grad():
            for batch in ([encoding], [encoding] * 2, [first], [encoding, first]):
                self._rows(batch)

    def _rows(self, encodings: list[Encoding]) -> tuple[Tensor, dict[str, int]]:
        """Texts of like lengths share a batch. Also returns the usage."""
        lengths = [len(each["input_ids"]) for each in encodings]
        if max(lengths) > self._context:
            raise too_long(f"a text has {max(lengths)} tokens; the context holds {self._context}")
        if not min(lengths):
            raise Refusal("a text holds no tokens")
        left = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        rows: dict[int, Tensor] = {}
        while left:
            count = max(_BATCH_TOKENS // lengths[left[0]], 1)
            batch, left = left[:count], left[count:]
            inputs = {
                name: self._padded(name, [encodings[number][name] for number in batch])
                for name in encodings[0]
            }
            results = self._finish(self._model(**inputs), inputs["attention_mask"])
            rows.update(zip(batch, results.float(), strict=True))
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(lengths))
        return torch.stack([rows[number] for number in range(len(rows))]), usage

    def _padded(self, name: str, rows: list[list[int]]) -> Tensor:
        """A decoder finds its last token by the padding. A width of 1 would need a new graph."""
        config = self._model.config.get_text_config()
        filler = (getattr(config, "pad_token_id", None) or 0) if name == "input_ids" else 0
        width = max(2, *map(len, rows))
        return torch.tensor([row + [filler] * (width - len(row)) for row in rows])

    def _encoded(self, *texts: str) -> Encoding:
        return dict(self._tokenizer(*texts, return_attention_mask=True))


class Embeddings(_Encoder):
    def __init__(self, subject: Pretrained, service: Service, source: Source) -> None:
        pool, self._normalizes = _pooling(source)
        super().__init__(subject, service, lambda out, mask: pool(out.last_hidden_state, mask))
        self._warm_up(self._encoded("A few words to start with."))
        self.routes: dict[str, Handler] = {"/v1/embeddings": self._handle}

    async def _handle(self, request: Request) -> Response:
        body = await self._service.read(request, schemas.Embedding)
        return await self._worker.run(request, partial(self._embed, body))

    def _embed(self, body: schemas.Embedding) -> Response:
        rows, usage = self._rows(list(map(self._text_or_tokens, schemas.each_prompt(body.input))))
        if (body.dimensions or 0) > rows.shape[1]:
            raise Refusal(f"the model has only {rows.shape[1]} dimensions", param="dimensions")
        rows = rows[:, : body.dimensions]
        rows = normalize(rows) if self._normalizes else rows
        vectors: list[Any] = rows.tolist()
        if body.encoding_format == "base64":
            vectors = [
                base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows.numpy()
            ]
        data = [{"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(vectors)]
        fields = {"object": "list", "model": self._service.name, "data": data, "usage": usage}
        return JSONResponse(fields)

    def _text_or_tokens(self, given: str | list[int]) -> Encoding:
        if isinstance(given, str):
            return self._encoded(given)
        if not 0 <= min(given) <= max(given) < self._model.config.get_text_config().vocab_size:
            raise Refusal("the input has tokens outside the vocabulary", param="input")
        blank = {name: [0] * len(given) for name in self._encoded("a")}
        return blank | {"input_ids": given, "attention_mask": [1] * len(given)}


class Reranking(_Encoder):
    """A classifier of pairs, with one label or with "relevant" as the second of two."""

    def __init__(self, subject: Pretrained, service: Service) -> None:
        labels = subject.model.config.num_labels
        if labels > 2:
            raise ValueError(f"{service.name} has {labels} labels, and a reranker has one or two")
        super().__init__(subject, service, lambda out, _: _relevance(out.logits.float()))
        self._warm_up(self._encoded("A question?", "A few words to start with."))
        self.routes: dict[str, Handler] = {"/v1/rerank": self._handle}

    async def _handle(self, request: Request) -> Response:
        body = await self._service.read(request, schemas.Rerank)
        return await self._worker.run(request, partial(self._rank, body))

    def _rank(self, body: schemas.Rerank) -> Response:
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        scores, usage = self._rows([self._encoded(body.query, text) for text in texts])
        results = [
            {"index": number, "relevance_score": scores[number].item()}
            | ({"document": {"text": texts[number]}} if body.return_documents else {})
            for number in scores.argsort(descending=True, stable=True)[: body.top_n].tolist()
        ]
        return JSONResponse({"model": self._service.name, "results": results, "usage": usage})


def _relevance(logits: Tensor) -> Tensor:
    return logits[:, 0].sigmoid() if logits.shape[1] == 1 else logits.softmax(1)[:, 1]


def _pooling(source: Source) -> tuple[Callable[[Tensor, Tensor], Tensor], bool]:
    """As sentence-transformers' files say, or else the mean. Also whether to normalize."""

    def read(name: str) -> Any:
        path = source.file(name)
        return None if path is None else json.loads(path.read_bytes())

    if (modules := read("modules.json")) is None:
        return _POOLINGS["mean"], True
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    config = read(f"{paths.get('Pooling')}/config.json") or {}
    # Older files have a flag for each way, such as "pooling_mode_mean_tokens".
    flags = [name for name, is_set in config.items() if name.startswith("pooling_mode_") and is_set]
    old = "+".join(name.removeprefix("pooling_mode_").partition("_token")[0] for name in flags)
    mode = str(config.get("pooling_mode", old))
    others = paths.keys() - {"Transformer", "Pooling", "Normalize"}
    if others or mode not in _POOLINGS:
        what = f"a {min(others)} module" if others else f"the pooling {mode!r}"
        raise ValueError(f"{source.name} has {what}, which the server cannot run")
    return _POOLINGS[mode], "Normalize" in paths
