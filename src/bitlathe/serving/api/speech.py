"""`/v1/audio/transcriptions`, with a Whisper model."""

import io
from functools import partial
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
from pydantic import ValidationError
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from bitlathe.integrations.pretrained import Pretrained
from bitlathe.serving.api import schemas
from bitlathe.serving.api.requests import Handler, Refusal, Service, Worker, invalid, read_bytes

SOUND_BYTES, MOST_SECONDS = 25 << 20, 1800
_MOST_SAMPLES = MOST_SECONDS * 48_000 * 2  # a small file can claim any rate and many channels


class Transcriptions:
    def __init__(self, subject: Pretrained, service: Service) -> None:
        self._model, self._processor = subject.model, subject.preprocessor
        self._service, self._worker = service, Worker(service)
        self._rate = self._processor.feature_extractor.sampling_rate
        self._transcribe(
            np.zeros(self._rate, np.float32), schemas.Transcription(), max_new_tokens=2
        )
        self.routes: dict[str, Handler] = {"/v1/audio/transcriptions": self._handle}

    async def _handle(self, request: Request) -> Response:
        body = await read_bytes(request, SOUND_BYTES)

        async def again() -> dict[str, Any]:
            return {"type": "http.request", "body": body}

        async with Request(request.scope, again).form(max_files=1, max_fields=32) as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise Refusal("the form must hold the recording as `file`", param="file")
            data, fields = await file.read(), {n: x for n, x in form.items() if n != "file"}
        try:
            options = schemas.Transcription.model_validate(fields)
        except ValidationError as error:
            raise invalid(error) from error
        self._service.require_model(options.model)
        text = await self._worker.run(request, partial(self._text_of, data, options))
        is_plain = options.response_format == "text"
        return PlainTextResponse(text) if is_plain else JSONResponse({"text": text})

    def _text_of(self, data: bytes, options: schemas.Transcription) -> str:
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as file:
                rate, frames = file.samplerate, file.frames
                if frames > MOST_SECONDS * rate or frames * file.channels > _MOST_SAMPLES:
                    raise Refusal(f"the recording is longer than {MOST_SECONDS // 60} minutes")
                sound = file.read(dtype="float32", always_2d=True).mean(1)
        except soundfile.SoundFileError as error:
            kinds = "WAV, FLAC, MP3, Ogg or AIFF"
            raise Refusal(f"the file is no recording in {kinds}", param="file") from error
        if len(sound) < rate / 10:
            raise Refusal("the recording is shorter than a tenth of a second", param="file")
        return self._transcribe(soxr.resample(sound, rate, self._rate), options)

    def _transcribe(self, sound: Any, options: schemas.Transcription, **more: Any) -> str:
        extract = partial(self._processor.feature_extractor, sampling_rate=self._rate)
        if len(sound) > self._processor.feature_extractor.n_samples:
            # Whisper goes through a long one in windows, from one timestamp to the next.
            extract = partial(extract, truncation=False, padding="longest")
            more["return_timestamps"] = True
        if options.language and getattr(self._model.generation_config, "is_multilingual", False):
            more["language"] = options.language
        if options.prompt:
            more["prompt_ids"] = torch.from_numpy(self._processor.get_prompt_ids(options.prompt))
        inputs = extract(sound, return_attention_mask=True, return_tensors="pt").to(
            self._model.dtype
        )
        tokens = self._model.generate(**inputs, temperature=options.temperature, **more)
        return str(self._processor.tokenizer.decode(tokens[0], skip_special_tokens=True)).strip()
