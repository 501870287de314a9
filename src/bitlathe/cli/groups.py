"""Groups of options that several commands take. Typer has none, so a function stands for each."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from typing import Any, get_args


@dataclass(frozen=True)
class Group:
    """A parameter of type `Annotated[T, Group(parse)]` gets what `parse` makes of its options."""

    parse: Callable[..., Any]


def flattened(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, taking each group's options in place of the group."""
    parsers: dict[str, Callable[..., Any]] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(function).parameters.items():
        match get_args(parameter.annotation):
            case (_, Group(parse)):
                parsers[name] = flattened(parse)
                parameters += signature(parsers[name]).parameters.values()
            case _:
                parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @functools.wraps(function)
    def run(**values: Any) -> Any:
        for name, parse in parsers.items():
            values[name] = parse(**{key: values.pop(key) for key in signature(parse).parameters})
        return function(**values)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
