"""What each request may hold. Fields that are not listed are ignored, as OpenAI's clients expect.

A field whose only allowed value is its default stands for something that is not supported: to
ignore it would give an answer of another kind than the client asked for.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

MOST_CHOICES = 16
MOST_TEXTS = 2048

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Tokens = Annotated[list[int], Field(min_length=1)]
Texts = Annotated[list[str], Field(min_length=1, max_length=MOST_TEXTS)]
Prompts = str | Texts | Tokens | Annotated[list[Tokens], Field(min_length=1, max_length=MOST_TEXTS)]


def each_prompt(prompts: Any) -> list[Any]:
    """Texts or lists of tokens."""
    return [prompts] if isinstance(prompts, str) or isinstance(prompts[0], int) else prompts


class Part(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Schema(Part):
    model: str | None = None


class StreamOptions(Part):
    include_usage: bool | None = None


class Writing(Schema):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None


class Completion(Writing):
    prompt: Prompts
    max_tokens: Count | None = 16
    logprobs: None = None
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None
    best_of: Literal[1] | None = None


class Text(Part):
    type: Literal["text"]
    text: str = ""


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Text] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class Chat(Writing):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: Literal[False] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    response_format: Text | None = None


class Embedding(Schema):
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None


class Document(Part):
    text: str


class Rerank(Schema):
    query: str
    documents: Annotated[list[str | Document], Field(min_length=1, max_length=MOST_TEXTS)]
    top_n: Count | None = None
    return_documents: bool | None = None


class Transcription(Schema):
    """The fields of its form, which are all text."""

    model_config = ConfigDict(strict=False)

    language: str | None = None
    prompt: Annotated[str, Field(max_length=800)] | None = None
    temperature: Share = 0
    response_format: Literal["json", "text"] = "json"
    stream: Literal["false"] | None = None
