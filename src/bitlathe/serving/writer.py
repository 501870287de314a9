"""Answering requests with a language model: many at once, and no prefix read twice."""

from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlathe.generation.batch import Batch
from bitlathe.generation.cache import physical_memory
from bitlathe.generation.drafts import Lookup
from bitlathe.generation.prefixes import Prefixes
from bitlathe.generation.sampling import Sampling
from bitlathe.generation.scores import applied
from bitlathe.generation.sequence import Sequence
from bitlathe.integrations.generation import DeclinedError
from bitlathe.integrations.generation.generate import ragged_decoder
from bitlathe.integrations.generation.settings import end_tokens
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.serving.answer import Answer
from bitlathe.serving.settings import Settings

SLOTS = 16
_PASS_TOKENS = 256  # a long prompt holds up the running answers for one such pass at a time
_RUNNING_SHARE, _REMEMBERED_SHARE = 1 / 2, 1 / 16  # of the machine's memory, for caches


class TooLongError(ValueError):
    pass


class _Job(Sampling):
    """If no token can be chosen for it, as from logits of NaN, the other jobs go on."""

    error: Exception | None = None

    def advance(self) -> None:
        try:
            super().advance()
        except RuntimeError as error:
            self.error, self.is_done = error, True


class Writer:
    """Any thread may `submit`. One thread calls `step` for as long as it `is_busy`.

    A model that our token loop cannot batch answers one request a step, through `generate()`.
    """

    def __init__(self, subject: Pretrained, context: int, slots: int = SLOTS) -> None:
        self.model, self.tokenizer = subject.model, subject.tokenizer
        self.context, self.slots = subject.at_most_context(context), slots
        self.waiting: deque[Answer] = deque()
        self._running: dict[_Job, Answer] = {}
        self._prefixes = Prefixes(physical_memory() * _REMEMBERED_SHARE)
        self._ends = {*end_tokens(self.model.generation_config), self.tokenizer.eos_token_id}
        self._batch: Batch | None = None
        self.objection: str | None = None  # to batching this model
        try:
            self._batch = Batch(ragged_decoder(self.model, self.context), pass_tokens=_PASS_TOKENS)
        except DeclinedError as declined:
            self.objection = str(declined)

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self._running)

    def chat_prompt(self, messages: list[dict[str, Any]], tools: Any = None) -> list[int]:
        if not self.tokenizer.chat_template:
            raise ValueError("the model has no chat template, so it can only continue text")
        try:
            encoded = self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, return_dict=True
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(
                f"the model's chat template refuses these messages: {error}"
            ) from error
        return list(encoded["input_ids"])

    def room_after(self, prompt: list[int], most_tokens: int | None) -> int:
        """How many tokens the answer may have. It refuses a prompt that the model cannot read."""
        vocabulary = self.model.config.get_text_config().vocab_size
        if not prompt:
            raise ValueError("the prompt holds no tokens")
        if not 0 <= min(prompt) <= max(prompt) < vocabulary:
            raise ValueError(f"the prompt has tokens outside the vocabulary of {vocabulary}")
        if len(prompt) >= self.context:
            raise TooLongError(
                f"the prompt has {len(prompt)} tokens, which fills the context of {self.context}"
            )
        room = self.context - (1 if self.model.config.is_encoder_decoder else len(prompt))
        return min(room, most_tokens or room)

    def submit(self, answer: Answer) -> None:
        answer.begin(self.tokenizer, self._ends)
        self.waiting.append(answer)

    def warm_up(self) -> None:
        """After this, no request waits for a trace, for a kernel or for the chat template."""
        with suppress(ValueError):  # it may have none
            self.chat_prompt([{"role": "user", "content": "Hello"}])
        self.submit(answer := Answer([1, 2, 3], 3, Settings()))
        while self.is_busy:
            self.step()
        if answer.error is not None:
            raise answer.error

    def step(self) -> None:
        """A failure ends the answers that were running, each with that error."""
        try:
            with torch.no_grad():
                if self._batch is None:
                    self._write_alone(self.waiting.popleft())
                else:
                    self._write_together(self._batch)
        except BaseException as error:
            for answer in self._running.values():
                answer.end(error if isinstance(error, Exception) else None)
            self._running.clear()
            if not isinstance(error, Exception):
                raise

    def _write_together(self, batch: Batch) -> None:
        while self.waiting and self._has_room_for(self.waiting[0], batch):
            answer = self.waiting.popleft()
            try:
                self._running[self._job(answer, batch)] = answer
            except Exception as error:
                answer.end(error)
        batch.jobs = [job for job, answer in self._running.items() if not answer.is_cancelled]
        if batch.jobs:
            batch.step()
        for job, answer in list(self._running.items()):
            if job.is_done or answer.is_cancelled:
                del self._running[job]
                self._prefixes.keep(job.sequences[0])
                answer.end(job.error)

    def _has_room_for(self, newcomer: Answer, batch: Batch) -> bool:
        answers, layout = [*self._running.values(), newcomer], batch.decoder.architecture.layout
        size = sum(layout.bytes_for(len(x.prompt) + x.most_tokens) for x in answers)
        fits = len(answers) <= self.slots and size <= physical_memory() * _RUNNING_SHARE
        # It could not be read in this pass anyway, and may yet share a start with what is.
        is_pass_full = sum(sequence.unread for sequence in self._sequences()) >= _PASS_TOKENS
        return (fits and not is_pass_full) or not self._running or newcomer.is_cancelled

    def _sequences(self) -> list[Sequence]:
        return [job.sequences[0] for job in self._running]

    def _job(self, answer: Answer, batch: Batch) -> _Job:
        sequence = batch.decoder.sequence(answer.prompt.copy())
        architecture = batch.decoder.architecture
        answer.cached_tokens = self._prefixes.resume(sequence, self._sequences())
        if architecture.is_exact:
            sequence.drafter = Lookup(architecture.experience)
            sequence.limit = len(answer.prompt) + answer.most_tokens - 1
        policy = answer.settings.policy(self.model.generation_config, len(answer.prompt))
        policy.criteria.append(lambda ids, _: answer.add(int(ids[0, -1])))
        return _Job([sequence], np.array([answer.prompt]), policy)

    def _write_alone(self, answer: Answer) -> None:
        start = 1 if self.model.config.is_encoder_decoder else len(answer.prompt)
        policy, ids = answer.settings.policy(self.model.generation_config, start), answer.prompt

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            """Leaves greedy search only the token that the request's own settings pick."""
            token = policy.choose(applied(policy.rules, ids.numpy(), logits))
            return torch.full_like(logits, -torch.inf).index_fill_(1, torch.from_numpy(token), 0)

        try:
            if not answer.is_cancelled:
                self.model.generate(
                    torch.tensor([ids]),
                    attention_mask=torch.ones(1, len(ids), dtype=torch.long),
                    max_new_tokens=answer.most_tokens,
                    logits_processor=[choose],
                    stopping_criteria=[lambda ids, _: torch.tensor([answer.add(int(ids[0, -1]))])],
                    **{"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0},
                )
        except Exception as error:
            answer.end(error)
        else:
            answer.end()
