"""Reading a request within the limits, and refusing it in OpenAI's shape."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from bitlathe.serving.api.model_thread import ModelThread
from bitlathe.serving.api.schemas import Schema

JSON_BYTES = 2 << 20

T = TypeVar("T")
Body = TypeVar("Body", bound=Schema)
Handler = Callable[[Request], Awaitable[Response]]

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


@dataclass
class Refusal(Exception):
    message: str
    status: int = 400
    code: str | None = None
    param: str | None = None

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        fields = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def response(self) -> Response:
        return JSONResponse(self.body(), self.status)


def too_long(message: str) -> Refusal:
    return Refusal(message, code="context_length_exceeded")


@dataclass(frozen=True)
class Service:
    """What the server was started with."""

    name: str
    context: int  # tokens
    slots: int  # answers that are written at once
    queue: int  # requests that may wait besides
    thread: ModelThread = field(default_factory=ModelThread)

    def require_model(self, name: str | None) -> None:
        if name not in (None, "", self.name, PurePath(self.name).name):
            message = f"this server has only the model {self.name!r}"
            raise Refusal(message, 404, "model_not_found", "model")

    def require_room(self, waiting: int) -> None:
        if waiting > self.queue:
            message = f"the queue of {self.queue} requests is full; try again later"
            raise Refusal(message, 429, "queue_full")

    async def read(self, request: Request, schema: type[Body]) -> Body:
        # A web page may send other types to this machine without the browser asking first.
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            raise Refusal("the content type must be application/json", 415)
        try:
            body = schema.model_validate_json(await read_bytes(request, JSON_BYTES))
        except ValidationError as error:
            raise invalid(error) from error
        self.require_model(body.model)
        return body


def invalid(error: ValidationError) -> Refusal:
    first = max(error.errors(), key=lambda each: len(each["loc"]))  # a union's likeliest member
    name = str(first["loc"][0]) if first["loc"] else None
    message = first["msg"]
    if first["type"] in ("literal_error", "none_required"):
        message = f"{first['input']!r:.60} is not supported. {message}"
    return Refusal(f"{name or 'the body'}: {message}", param=name)


async def read_bytes(request: Request, most: int) -> bytes:
    refusal = Refusal(f"the body is larger than {most >> 20} MiB", 413, "body_too_large")
    if int(request.headers.get("content-length", 0)) > most:
        raise refusal
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise refusal
    return bytes(body)


async def departure(request: Request) -> None:
    """Returns when the client has gone. The body must have been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


class Worker:
    """Runs a model on one request after another."""

    def __init__(self, service: Service) -> None:
        self._service, self._pending = service, 0

    async def run(self, request: Request, work: Callable[[], T]) -> T:
        """Work that has not started is dropped if its client leaves."""
        self._service.require_room(self._pending)
        self._pending += 1
        result = asyncio.wrap_future(self._service.thread.submit(work))
        watcher = asyncio.create_task(departure(request))
        try:
            either: list[asyncio.Future[Any]] = [result, watcher]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise Refusal("the client has gone", 499)
            return result.result()
        finally:
            self._pending -= 1
            result.cancel()
            watcher.cancel()
