"""`bitlathe serve`"""

import signal
from typing import Annotated

from typer import Option

from bitlathe.cli import options, output, request_options
from bitlathe.cli.generate import note_saved_plan
from bitlathe.compat.collector import spare_existing_objects
from bitlathe.integrations.extras import require
from bitlathe.integrations.source import Source

_PACKAGES = ("transformers", "pydantic", "starlette", "uvicorn", "python_multipart")


def run(
    model: options.Model,
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="The port; 0 takes any that is free.")
    ] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. The default is this machine only.")
    ] = "127.0.0.1",
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", envvar="BITLATHE_API_KEY", help="Clients must send this key."),
    ] = None,
    context: Annotated[
        int, Option(min=2, metavar="N", help="The most tokens in a prompt and its answer.")
    ] = 8192,
    slots: Annotated[
        int, Option(min=1, max=256, metavar="N", help="Write this many answers at once.")
    ] = 16,
    queue: Annotated[
        int, Option(min=0, metavar="N", help="Let this many more wait, and refuse the rest.")
    ] = 64,
    compiled: options.Compile = True,
    *,
    request: request_options.Basic,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Serve one model through OpenAI's interface. A float model is quantized first."""
    if api_key == "" or not host:
        raise ValueError(f"{'--api-key' if host else '--host'} is empty")
    for package in _PACKAGES:
        require(package, "serve")
    from bitlathe.serving.api import app
    from bitlathe.serving.api.requests import Service

    source, service = Source.find(model, trust_remote_code), Service(model, context, slots, queue)
    with app.reserve(host, port) as reserved:
        subject = request.load_quantized(source)
        with output.step("Warming up"):
            routes = app.model_routes(subject, source, service, compiles=compiled)
        if compiled and subject.writes_text:
            note_saved_plan(model, request, subject)
        spare_existing_objects()
        address = f"http://{f'[{host}]' if ':' in host else host}:{reserved.getsockname()[1]}"
        server = app.Server(routes, service, api_key)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.stop)
        reserved.listen()
        output.note(f"Serving {', '.join(routes)} at {address}")
        server.run(reserved)
