"""A server in this process, on loopback."""

import threading
from contextlib import contextmanager

import openai
import torch

from bitlathe.integrations.pretrained import Pretrained
from bitlathe.integrations.source import Source
from bitlathe.serving.api import app
from bitlathe.serving.api.requests import Service


@contextmanager
def client_of(model, preprocessor, folder, name="tiny"):
    """`folder` has the files that lie beside the model."""
    service = Service(name, context=400, slots=2, queue=4)
    subject = Pretrained(model.eval(), preprocessor)
    server = app.Server(app.model_routes(subject, Source(str(folder), {}), service), service, None)
    with app.reserve("127.0.0.1", 0) as reserved:
        reserved.listen()
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.run, args=(reserved,))).start()
        try:
            with openai.OpenAI(base_url=url, api_key="-", max_retries=0) as client, torch.no_grad():
                yield client
        finally:
            server.stop()
            thread.join()
