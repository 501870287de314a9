"""The routes, the key, and running the server."""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from bitlathe.graph.compiled import compile
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.integrations.source import Source
from bitlathe.serving.api.completions import Completions
from bitlathe.serving.api.encoders import Embeddings, Reranking
from bitlathe.serving.api.requests import Handler, Refusal, Service


def model_routes(
    subject: Pretrained, source: Source, service: Service, *, compiles: bool = False
) -> dict[str, Handler]:
    """Those that this kind of model can serve, warmed up."""
    model = subject.model
    if subject.tokenizer is None:
        raise ValueError(f"{source.name} has no tokenizer")
    endpoints: Callable[[Pretrained, Service], Any]
    if model.config.model_type == "whisper" and model.can_generate():
        from bitlathe.serving.api.speech import Transcriptions  # it loads a library of codecs

        endpoints = Transcriptions
    elif not subject.reads_text:
        raise ValueError(f"{source.name} is a {type(model).__name__}, which the server cannot run")
    elif type(model).__name__.endswith("ForSequenceClassification"):
        endpoints = Reranking
    elif subject.writes_text and source.file("modules.json") is None:
        endpoints = Completions
    else:
        endpoints, model = partial(Embeddings, source=source), model.base_model
    if compiles:
        compile(model, skip_padding=True)  # no endpoint reads a padded position
    return dict(endpoints(Pretrained(model, subject.preprocessor), service).routes)


def application(routes: dict[str, Handler], service: Service, key: str | None) -> Starlette:
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "user"}

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def one_model(request: Request) -> Response:
        service.require_model(request.path_params["name"])
        return JSONResponse(card)

    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return Refusal(f"the server failed: {type(error).__name__}", 500).response()
        served = f"; this model serves {', '.join(routes)}" if error.status_code == 404 else ""
        return Refusal(error.detail + served, error.status_code).response()

    guard = _guard(key)
    table = [Route(path, guard(handler), methods=["POST"]) for path, handler in routes.items()]
    table += [Route("/v1/models", guard(models)), Route("/v1/models/{name:path}", guard(one_model))]
    handlers = {HTTPException: refuse, Exception: refuse}
    return Starlette(routes=[*table, Route("/health", health)], exception_handlers=handlers)


def _guard(key: str | None) -> Callable[[Handler], Handler]:
    def guard(handler: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            given = request.headers.get("authorization", "").encode("latin-1")
            try:
                if key is not None and not secrets.compare_digest(given, f"Bearer {key}".encode()):
                    raise Refusal("the API key is missing or wrong", 401, "invalid_api_key")
                return await handler(request)
            except Refusal as refusal:
                return refusal.response()
            except (ValueError, ClientDisconnect) as error:  # the libraries word these for users
                return Refusal(str(error)).response()

        return guarded

    return guard


def reserve(host: str, port: int) -> socket.socket:
    """A socket that refuses connections until it is served."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        reserved = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return reserved


class Server:
    def __init__(self, routes: dict[str, Handler], service: Service, key: str | None) -> None:
        app, self._thread = application(routes, service, key), service.thread
        self._server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))

    def run(self, listening: socket.socket) -> None:
        """The calling thread runs the model."""

        def speak_http() -> None:
            try:
                self._server.run([listening])
            finally:
                self._thread.stop()

        threading.Thread(target=speak_http, name="bitlathe server", daemon=True).start()
        self._thread.run()

    def stop(self, *_: object) -> None:
        """Once the answers that it has taken on are finished, or at once if it is asked again."""
        self._server.force_exit = self._server.should_exit
        self._server.should_exit = True
