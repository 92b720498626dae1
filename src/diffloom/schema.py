"""Declaring a field of a request or a training setting once, with its help and its valid values.

A field is declared as `steps: Annotated[int | None, Option("Denoising steps.", ge=1, le=1000)] = None`. Flags, Python
keywords, HTTP fields, forms and error messages are all derived from that.
"""

import functools
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Annotated, Any, Self, TypeVar, cast, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, create_model, model_validator
from pydantic_core import core_schema

from diffloom.errors import InputError, Message, Spelling, as_keyword, field_named, nearest

T = TypeVar("T")
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "dict": "a mapping",
    "model": "a mapping",
}
"""What to give, by the first word of pydantic's type of error."""


@dataclass(frozen=True, eq=False)
class Option:
    """The help text and valid values of an option, attached to its field with `Annotated`.

    A range or choices apply to each item of a list or mapping.
    """

    help: str = ""
    """`$name` in it is another field."""
    _: KW_ONLY
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    choices: Collection[str] = ()
    unset: str | None = None
    """What happens if the field is not given, such as "the model's", where its default does not show that."""
    metavar: str | None = None
    flag: str | None = None
    """The command-line flag, if it is not the keyword with dashes."""
    http_name: str | None = None
    """The field's name in HTTP requests, if it is not the keyword."""
    keyword: str | None = None
    """The name under which users give a dataclass's field, if it is not the field's own."""
    given_as: Any = None
    """The plain type in which users give a dataclass's field, if it is not the field's own."""
    parse: Callable[[Any], Any] | None = None
    """Turns the value that was given into the dataclass's field."""

    def described(self, spell: Spelling = as_keyword) -> str:
        """Return the help text, with each `$option` in it formatted by `spell`, as a flag or a keyword."""
        return re.sub(r"\$(\w+)", lambda match: spell(match[1]), self.help)

    def remedy_for(self, value: object) -> str | None:
        """Return advice such as "give a number from 1 to 9" for an invalid value, or None for a valid one."""
        if isinstance(value, str):
            return f"choose from {', '.join(self.choices)}" if self.choices and value not in self.choices else None
        if isinstance(value, int | float):
            return None if self._is_in_range(value) else f"give {self._range}"
        if isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            return next(filter(None, map(self.remedy_for, items)), None)
        return None

    def _is_in_range(self, number: float) -> bool:
        return (
            -math.inf < number < math.inf
            and (self.ge is None or number >= self.ge)
            and (self.gt is None or number > self.gt)
            and (self.le is None or number <= self.le)
        )

    @property
    def _range(self) -> str:
        if self.gt is not None:
            return (
                f"a finite number above {self.gt}" if self.le is None else f"a number above {self.gt}, up to {self.le}"
            )
        if self.ge is not None:
            return f"a finite number, {self.ge} or more" if self.le is None else f"a number from {self.ge} to {self.le}"
        return "a finite number" if self.le is None else f"a number up to {self.le}"

    def _validate(self, value: object, validate_type: Callable[[object], T]) -> T:
        result = validate_type(value)
        if isinstance(value, bool) and type(result) in (int, float):  # pydantic would read True as 1.
            raise ValueError(f"give {self._range}")
        if remedy := self.remedy_for(result):
            raise ValueError(remedy)
        return result

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_wrap_validator_function(self._validate, handler(source))

    def __get_pydantic_json_schema__(self, schema: core_schema.CoreSchema, handler: Any) -> dict[str, Any]:
        described = handler(schema) | {"description": self.described()}
        limits = {"minimum": self.ge, "exclusiveMinimum": self.gt, "maximum": self.le}
        for variant in described.get("anyOf", [described]):
            item = variant.get("items", variant)
            if item.get("type") in ("integer", "number"):
                item |= {name: limit for name, limit in limits.items() if limit is not None}
            elif item.get("type") == "string" and self.choices:
                item["enum"] = list(self.choices)
        return described


class Schema(BaseModel):
    """The base of the pydantic models that hold what users write. An unknown key is refused."""

    # Validators are built at first use, which keeps `--help` quick.
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), defer_build=True)

    @classmethod
    def options(cls) -> dict[str, Option]:
        """Return the `Option` of each field that has one, by the field's name."""
        return {
            name: marker
            for name, field in cls.model_fields.items()
            for marker in field.metadata
            if isinstance(marker, Option)
        }

    @classmethod
    def shown_default(cls, name: str) -> object:
        """Return the default that `--help` shows for an option, or a false value if it shows none."""
        field = cls.model_fields[name]
        return cls.options()[name].unset or (not field.is_required() and field.default)

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str = "") -> Self:
        """Validate what a user gave, and raise the `input_error` for the first bad value."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise input_error(error, cls, origin) from None


class Keywords(Schema):
    """A command's options as the user gave them, in plain values that JSON can hold. None means "not given"."""

    @model_validator(mode="before")
    @classmethod
    def _keep_given(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: _without_paths(value) for name, value in values.items() if value is not None}

    @classmethod
    def from_keywords(cls, **keywords: object) -> Self:
        """Validate the keywords of a Python call. An unknown one is a `TypeError`, as for any function."""
        if unknown := [name for name in keywords if name not in cls.model_fields]:
            raise TypeError(
                f"there is no keyword {unknown[0]!r}; the nearest is {nearest(unknown[0], cls.model_fields)!r}"
            )
        return cls.parse(keywords)

    def given(self) -> dict[str, Any]:
        """Return the fields that have a value, without a job's `kind` and `version`."""
        return {name: value for name, value in self if value is not None and name not in ("kind", "version")}


class Job(Keywords):
    """The base class of a command's options when they are stored as a JSON job, such as a `generate` or `train` job.

    Each subclass adds its `kind`, as a `Literal` with a default.
    """

    version: int = 1


def _without_paths(value: object) -> object:
    if isinstance(value, list | tuple):
        items = map(_without_paths, value)
        return list(items) if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {_without_paths(key): _without_paths(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Repeatable = Annotated[list[T], BeforeValidator(_as_list)]
"""The type of an option that may be given several times. In Python, one value stands for a list of one."""


def input_error(error: ValidationError, schema: type[BaseModel], origin: str = "") -> InputError:
    """Turn pydantic's first validation error into an `InputError` that names the field, its value and what to give.

    A field of `Keywords` is spelled by the front end. Any other is named by its dotted key, such as `lora.rank`.
    `origin` follows the name, as " in run.yaml" does.
    """
    problems = error.errors()
    first = problems[0]
    key, section = _key_at(first["loc"], schema)
    name = Message("{key}{origin}", key=field_named(key) if issubclass(schema, Keywords) else key, origin=origin)
    if first["type"] == "extra_forbidden":
        prefix = f"{key}." if key else ""
        unknown = str(first["loc"][-1])[:60]
        return InputError(
            f"there is no setting {prefix}{unknown}{origin}; try {prefix}{nearest(unknown, section.model_fields)}"
        )
    if first["type"] == "missing":
        return InputError.about("{name} is missing; give it", name=name)
    if first["type"] == "value_error":
        remedy = str(first["ctx"]["error"])
    else:  # A union fails once for each of its types.
        expected = [_expected_by(problem) for problem in problems if _key_at(problem["loc"], schema)[0] == key]
        remedy = "give " + " or ".join(dict.fromkeys(expected))
    return _bad_value(name, first["input"], remedy) if key else InputError(remedy)


def _key_at(location: tuple[int | str, ...], schema: type[BaseModel]) -> tuple[str, type[BaseModel]]:
    """Return the dotted key at an error's location, and the innermost model on the way there."""
    names = []
    for part in location:
        if field := schema.model_fields.get(str(part)):
            names.append(str(part))
            types = field.annotation, *get_args(field.annotation)
            inner = next((kind for kind in types if isinstance(kind, type(BaseModel))), None)
            if inner is None:
                break
            schema = inner
    return ".".join(names), schema


def _expected_by(problem: Any) -> str:
    if problem["type"] == "literal_error":
        return problem["ctx"]["expected"]
    return _EXPECTED.get(problem["type"].partition("_")[0], f"another value ({problem['msg']})")


def _bad_value(name: object, value: object, remedy: str) -> InputError:
    return InputError.about("{name} is {value}; {remedy}", name=name, value=repr(value)[:100], remedy=remedy)


# The requests that the code passes around are frozen dataclasses with `Option`s, which copy and pickle quickly.
# The rest of this module derives their pydantic models, and builds them from those.


@functools.cache
def options_of(request_class: type) -> dict[str, Option]:
    """Return the `Option` of each field of a dataclass that has one, with its `keyword` and `given_as` filled in."""
    options = {}
    for field in fields(request_class):
        if get_origin(field.type) is Annotated:
            own_type, option = get_args(field.type)
            shown_default = str(field.default) if field.default else None
            options[field.name] = replace(
                option,
                keyword=option.keyword or field.name,
                given_as=option.given_as or own_type,
                unset=option.unset or shown_default,
            )
    return options


def keywords_of(*request_classes: type, only: Collection[str] | None = None, without: Collection[str] = ()) -> Any:
    """Return a `Keywords` model, for use as a base class, with a field for each option of these dataclasses."""
    definitions: dict[Any, Any] = {
        option.keyword: (Annotated[option.given_as | None, option], None)
        for request_class in request_classes
        for option in options_of(request_class).values()
        if option.keyword not in without and (only is None or option.keyword in only)
    }
    return create_model("Keywords", __base__=Keywords, **definitions)


def take(request_class: type[T], given: dict[str, Any], **others: Any) -> T:
    """Build a dataclass from the validated options in `given`, and remove those options. `others` sets more fields."""
    for name, option in options_of(cast(type, request_class)).items():
        value = given.pop(str(option.keyword), None)
        if value is not None:
            others[name] = option.parse(value) if option.parse else value
    return request_class(**others)


def check_values(request: Any, name_of: Callable[[str], object] = field_named) -> None:
    """Refuse a dataclass that has a field outside its range or choices."""
    request_class: type = type(request)
    for name, option in options_of(request_class).items():
        value = getattr(request, name)
        if value is not None and (remedy := option.remedy_for(value)):
            raise _bad_value(name_of(str(option.keyword)), value, remedy)
