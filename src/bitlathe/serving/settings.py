"""How a request wants its tokens chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from bitlathe.generation.sampling import Policy
from bitlathe.generation.scores import Bias, MinP, RepetitionPenalty, Rule, Temperature, TopK, TopP

_COLDEST = 1e-5  # below this temperature, scores could overflow and the likeliest wins anyway


@dataclass(frozen=True)
class Settings:
    """Those that are None follow the model's own generation config."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def policy(self, config: Any, prompt_length: int) -> Policy:
        def setting(name: str) -> Any:
            own = getattr(self, name)
            return getattr(config, name, None) if own is None else own

        rules: list[Rule] = []
        if setting("repetition_penalty") not in (None, 1):
            rules.append(RepetitionPenalty(setting("repetition_penalty")))
        if self.logit_bias or self.presence_penalty or self.frequency_penalty:
            penalties = self.presence_penalty, self.frequency_penalty
            rules.append(Bias(self.logit_bias, *penalties, prompt_length))
        temperature = self.temperature
        if temperature is None:
            temperature = (config.temperature or 1.0) if config.do_sample else 0.0
        if temperature < _COLDEST:
            return Policy(rules)
        rules.append(Temperature(temperature))
        rules += [TopK(setting("top_k"))] if setting("top_k") else []
        rules += [TopP(setting("top_p"))] if setting("top_p") not in (None, 1) else []
        rules += [MinP(setting("min_p"))] if setting("min_p") else []
        generator = torch.Generator()  # its own, so that other requests cannot change its draws
        if self.seed is None:
            generator.seed()
        else:
            generator.manual_seed(self.seed % 2**64)
        return Policy(rules, samples=True, generator=generator)
