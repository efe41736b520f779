"""Checking the fields of a request, in any of the server's protocols."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from manylane import Priority
from manylane.errors import InputError
from manylane.serving.refusals import explain, quote

Count = Annotated[int, Field(ge=0, lt=1 << 64)]
_PRIORITIES = {0: Priority.MEDIUM, 1: Priority.HIGH, 2: Priority.MEDIUM}


class FieldError(InputError):
    """A request is refused for its field `param`."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


class Message(BaseModel):
    """A field that the server does not know is refused, since it might change the answer."""

    model_config = ConfigDict(extra="forbid", strict=True)
    _known: ClassVar[frozenset[str]]

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        cls._known = frozenset(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _with_one_stranger(cls, given: Any) -> Any:
        """Pydantic would describe every unknown field, at many times the cost of a known one."""
        if not isinstance(given, dict) or cls._known.issuperset(given):
            return given
        stranger = next(key for key in given if key not in cls._known)
        return {key: given[key] for key in (*cls._known, stranger) if key in given}


M = TypeVar("M", bound=Message)


def checked(kind: type[M], document: object) -> M:
    if not isinstance(document, dict):
        raise InputError("bad request: the body must be a JSON object")
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        place = error.errors(include_url=False, include_input=False)[0]["loc"]
        raise FieldError(quote(str(place[0]))[1:-1], f"bad request: {explain(error)}") from None


def priority_of(number: int) -> Priority:
    """As Triton numbers them."""
    return _PRIORITIES.get(number, Priority.LOW)
