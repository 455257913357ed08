"""Request bodies. A parameter that a body does not list is refused, since it may change the output."""

from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    ValidationError,
    model_validator,
)

from mortice.errors import RequestError
from mortice.request import SamplingParams
from mortice.server.api.failures import Json

MAX_CHOICES = 1024
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A long list of wrong items costs one error, not one each."""
Count = Annotated[int, Field(ge=1, le=MAX_CHOICES)]


def _kind(value: Any) -> str:
    return "list" if isinstance(value, list) else "text"


TextOr = Annotated[Annotated[str, Tag("text")] | Annotated[Items[T], Tag("list")], Discriminator(_kind)]
"""One string, or a list. Only the form that was meant is tried, and complained about."""


def _prompt_form(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return "text"
    first = prompt[0] if prompt else 0
    return "texts" if isinstance(first, str) else "lists" if isinstance(first, list) else "ids"


Prompt = str | list[int]
Prompts = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[Items[StrictInt], Tag("ids")]
    | Annotated[Items[str], Tag("texts")]
    | Annotated[Items[Items[StrictInt]], Tag("lists")],
    Discriminator(_prompt_form),
]


def is_batch(prompts: Prompts) -> bool:
    return _prompt_form(prompts) in ("texts", "lists")


def listed(prompts: Any) -> list[Prompt]:
    return list(prompts) if is_batch(prompts) else [prompts]


def check_count(choices: int) -> None:
    if choices > MAX_CHOICES:
        raise RequestError(f"One request may ask for {MAX_CHOICES} choices in all.", "prompt")


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    NO_EFFECT: ClassVar[dict[str, Any]] = {}
    """Unsupported parameters, and the value of each that asks for nothing."""
    IGNORED: ClassVar[tuple[str, ...]] = ()
    """Parameters that do not bear on the output."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        kept = {
            k: v
            for k, v in body.items()
            if v is not None and v != cls.NO_EFFECT.get(k) and k not in cls.IGNORED
        }
        for name in kept:  # pydantic would make an error of each
            if name not in cls.names():
                raise RequestError(f"The parameter {name[:80]!r} is not supported", name[:80])
        return kept

    @classmethod
    @cache
    def names(cls) -> set[str]:
        return {field.alias or name for name, field in cls.model_fields.items()}

    @classmethod
    def read(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise _complaint(error, body) from None

    def sampling(self, **others: Any) -> SamplingParams:
        """From the fields that have the names of its own, and `others`."""
        shared = type(self).model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        return SamplingParams(**{name: getattr(self, name) for name in shared} | others)


def _complaint(error: ValidationError, body: Any) -> RequestError:
    # Of a union's complaints, the deepest is about the form that was meant.
    deepest = max(error.errors(include_input=False, include_url=False), key=lambda one: len(one["loc"]))
    path = []
    for step in deepest["loc"]:  # which also holds the names of a union's members
        if isinstance(body, list) and isinstance(step, int):
            path.append(f"[{step}]")
            body = body[step]
        elif isinstance(body, dict) and step in body:
            path.append(f".{step!s:.80}")
            body = body[step]
    if deepest["type"] == "missing" and not "".join(path).endswith(f".{deepest['loc'][-1]}"):
        path.append(f".{deepest['loc'][-1]}")
    param = getattr(deepest.get("ctx", {}).get("error"), "param", None)
    where, message = "".join(path).removeprefix("."), deepest["msg"].removeprefix("Value error, ")[:300]
    return RequestError(
        f"{where}: {message[0].lower()}{message[1:]}." if where else f"{message}.", where or param
    )
