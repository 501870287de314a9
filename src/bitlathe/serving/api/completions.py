"""`/v1/chat/completions` and `/v1/completions`."""

import asyncio
import json
import time
import uuid
import warnings
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from bitlathe.compat.transformers import response_template
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.serving.answer import Answer
from bitlathe.serving.api import schemas
from bitlathe.serving.api.requests import Handler, Refusal, Service, departure, too_long
from bitlathe.serving.settings import Settings
from bitlathe.serving.writer import TooLongError, Writer

Json = dict[str, Any]
Event = tuple[int, str | None]  # a choice's number, and its next text or None at its end

# Waking the HTTP thread and the client takes a core from the model, so the chunks of a stream go
# out together, about as often as a screen can show them.
_SECONDS_BETWEEN_WRITES = 0.03


class Completions:
    def __init__(self, subject: Pretrained, service: Service) -> None:
        self._service, self._writer = service, Writer(subject, service.context, service.slots)
        self._writer.warm_up()
        if self._writer.objection:
            message = f"this model answers one request at a time: {self._writer.objection}"
            warnings.warn(message, stacklevel=1)
        self._template = response_template(subject.tokenizer, subject.model.config)
        self._open: set[Answer] = set()  # running or waiting, and still wanted
        self._is_called_for = False  # a call of `_write` is waiting to start
        self.routes: dict[str, Handler] = {
            "/v1/chat/completions": self._chat,
            "/v1/completions": self._complete,
        }

    def _write(self) -> None:
        self._is_called_for = False
        while self._writer.is_busy:
            self._writer.step()

    async def _chat(self, request: Request) -> Response:
        body = await self._service.read(request, schemas.Chat)
        body.max_tokens = body.max_completion_tokens or body.max_tokens
        tools, messages = body.tools or None, list(map(_for_template, body.messages))
        tools = None if body.tool_choice == "none" else tools
        prompt = await run_in_threadpool(self._writer.chat_prompt, messages, tools)
        reply = _ChatReply(self._service.name, self._answers([prompt], body))
        if tools and self._template is not None:
            reply.parse = partial(self._parsed, tools)
        return await self._respond(request, body, reply)

    async def _complete(self, request: Request) -> Response:
        body = await self._service.read(request, schemas.Completion)
        encode, prompts = self._writer.tokenizer.encode, schemas.each_prompt(body.prompt)
        if len(prompts) * (body.n or 1) > schemas.MOST_CHOICES:
            raise Refusal(f"a request may ask for at most {schemas.MOST_CHOICES} choices")
        prompts = [await run_in_threadpool(encode, x) if isinstance(x, str) else x for x in prompts]
        answers = self._answers(prompts, body)
        for answer in answers:
            answer.continues_prompt = not self._writer.model.config.is_encoder_decoder
        return await self._respond(request, body, _Reply(self._service.name, answers))

    def _answers(self, prompts: list[list[int]], body: schemas.Writing) -> list[Answer]:
        vocabulary = self._writer.model.config.get_text_config().vocab_size
        if not all(0 <= token < vocabulary for token in body.logit_bias or ()):
            raise Refusal("logit_bias names a token outside the vocabulary", param="logit_bias")
        given = body.model_dump(include=set(Settings.__dataclass_fields__), exclude_none=True)
        stop, answers = [body.stop] if isinstance(body.stop, str) else body.stop or [], []
        for prompt in prompts:
            try:
                room = self._writer.room_after(prompt, body.max_tokens)
            except TooLongError as error:
                raise too_long(str(error)) from error
            for number in range(body.n or 1):
                given["seed"] = None if body.seed is None else body.seed + number
                answers.append(Answer(prompt, room, Settings(**given), stop))
        return answers

    def _parsed(self, tools: list[Json], answer: Answer) -> Json:
        """The message with its tool calls, or as plain text if the model has garbled them."""
        tokenizer, message = self._writer.tokenizer, {"content": answer.text}
        with suppress(ValueError, KeyError, TypeError):
            parts = tokenizer.parse_response(
                answer.tokens, self._template, prefix=answer.prompt, tools=tools
            )
            if calls := [_tool_call(each["function"]) for each in parts.get("tool_calls") or ()]:
                return {"content": parts.get("content") or None, "tool_calls": calls}
        return message

    async def _respond(self, request: Request, body: schemas.Writing, reply: "_Reply") -> Response:
        events = self._start(request, reply.answers, streams=bool(body.stream and not reply.parse))
        if body.stream:
            with_usage = bool(body.stream_options and body.stream_options.include_usage)
            return StreamingResponse(
                reply.stream(events, with_usage), media_type="text/event-stream"
            )
        async for _ in events:
            pass
        return JSONResponse(reply.whole())

    def _start(
        self, request: Request, answers: list[Answer], streams: bool
    ) -> AsyncIterator[list[Event]]:
        self._service.require_room(len(self._open) + len(answers) - self._service.slots)
        loop, events = asyncio.get_running_loop(), asyncio.Queue[list[Event] | None]()
        held, due = list[Event](), 0.0

        def send(number: int, text: str | None = None) -> None:
            nonlocal held, due
            held.append((number, text))
            if text is None or time.monotonic() >= due:
                with suppress(RuntimeError):  # the server has been stopped
                    loop.call_soon_threadsafe(events.put_nowait, held)
                held, due = [], time.monotonic() + _SECONDS_BETWEEN_WRITES

        def release(_: object) -> None:
            self._open.difference_update(answers)
            for answer in answers:
                answer.is_cancelled = True
            events.put_nowait(None)

        async def until_all_end() -> AsyncIterator[list[Event]]:
            try:
                for _ in answers:  # an end is the last event of its list
                    while (some := await events.get()) and some[-1][1] is not None:
                        yield some
                    if some is None:
                        raise Refusal("the client has gone", 499)
                    if error := answers[some[-1][0]].error:
                        raise Refusal(f"the model failed: {error}", 500)
                    yield some
            finally:
                watcher.cancel()

        # It watches from now on, since a stream that never starts would clean nothing up.
        watcher = asyncio.create_task(departure(request))
        watcher.add_done_callback(release)
        for number, answer in enumerate(answers):
            answer.on_end = partial(send, number)
            answer.on_text = partial(send, number) if streams else None
            self._open.add(answer)
            self._writer.submit(answer)
        if not self._is_called_for:
            self._is_called_for = True
            self._service.thread.submit(self._write)
        return until_all_end()


class _Reply:
    """The JSON of a completion."""

    prefix, kinds = "cmpl", ("text_completion", "text_completion")  # whole, and streamed
    parse: Any = None  # finds tool calls in a finished answer, whose text cannot be streamed

    def __init__(self, model: str, answers: list[Answer]) -> None:
        self.answers, name = answers, f"{self.prefix}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = [self._last(number, streamed=False) for number in range(len(self.answers))]
        return self._head | {"object": self.kinds[0], "choices": choices, "usage": self._usage()}

    async def stream(
        self, events: AsyncIterator[list[Event]], with_usage: bool
    ) -> AsyncIterator[str]:
        def chunk(*choices: Json, **more: Any) -> str:
            fields = self._head | {"object": self.kinds[1], "choices": choices} | more
            return f"data: {json.dumps(fields)}\n\n"

        try:
            for opening in self._openings():
                yield chunk(opening)
            async for some in events:
                yield "".join(
                    chunk(self._last(n, streamed=True) if text is None else self._next(n, text))
                    for n, text in some
                )
        except Refusal as refusal:
            yield f"data: {json.dumps(refusal.body())}\n\n"
            return
        if with_usage:
            yield chunk(usage=self._usage())
        yield "data: [DONE]\n\n"

    def _openings(self) -> list[Json]:
        return []

    def _next(self, number: int, text: str | None) -> Json:
        return _choice(number, None, text=text)

    def _last(self, number: int, *, streamed: bool) -> Json:
        answer = self.answers[number]
        return _choice(number, answer.finish or "stop", text="" if streamed else answer.text)

    def _usage(self) -> Json:
        prompts = {id(answer.prompt): answer for answer in self.answers}.values()
        read = sum(len(answer.prompt) for answer in prompts)
        written = sum(len(answer.tokens) for answer in self.answers)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in prompts)},
        }


class _ChatReply(_Reply):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _openings(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [_choice(number, None, delta=delta) for number in range(len(self.answers))]

    def _next(self, number: int, text: str | None) -> Json:
        return _choice(number, None, delta={"content": text})

    def _last(self, number: int, *, streamed: bool) -> Json:
        answer = self.answers[number]
        message: Json = {} if streamed else {"content": answer.text}
        message = self.parse(answer) if self.parse else message
        finish = "tool_calls" if "tool_calls" in message else answer.finish or "stop"
        if not streamed:
            return _choice(number, finish, message={"role": "assistant"} | message)
        for index, call in enumerate(message.get("tool_calls", ())):
            call["index"] = index
        return _choice(number, finish, delta=message)


def _choice(number: int, finish: str | None, **content: Any) -> Json:
    return {"index": number, **content, "logprobs": None, "finish_reason": finish}


def _tool_call(function: Json) -> Json:
    arguments = function["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    called = {"name": function["name"], "arguments": text}
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": called}


def _for_template(message: schemas.Message) -> Json:
    """Templates want text in one piece, and a tool's arguments as an object."""
    fields, content = message.model_dump(exclude_none=True), message.content or ""
    fields["content"] = content if isinstance(content, str) else "".join(x.text for x in content)
    fields["role"] = "system" if message.role == "developer" else message.role
    for call in fields.get("tool_calls", ()):
        with suppress(ValueError, KeyError, TypeError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return fields
