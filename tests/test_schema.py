"""Fields that are declared once, and the errors that pydantic's complaints become."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pytest

from diffloom.errors import InputError, as_flag, describe
from diffloom.schema import Option, Repeatable, Schema, check_values, keywords_of, take


class Section(Schema):
    rank: Annotated[int | Literal["all"], Option("A size.", ge=1, le=8)] = 4
    rates: Annotated[dict[str, float], Option("Rates by layer.", gt=0)] = {}  # noqa: RUF012


class Run(Schema):
    method: Annotated[str, Option("How to train.", choices=("lora", "full"))] = "lora"
    lora: Section = Section()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lora": {"rank": 9}}, "lora.rank is 9; give a number from 1 to 8"),
        ({"lora": {"rank": True}}, "lora.rank is True; give a number from 1 to 8"),
        ({"lora": {"rank": "some"}}, "lora.rank is 'some'; give a whole number or 'all'"),
        ({"lora": {"rates": {"a": float("nan")}}}, "lora.rates is {'a': nan}; give a finite number above 0"),
        ({"lora": {"rnak": 1}}, "there is no setting lora.rnak; try lora.rank"),
        ({"lora": 3}, "lora is 3; give a mapping"),
        ({"method": "dora"}, "method is 'dora'; choose from lora, full"),
    ],
)
def test_an_error_names_the_key_the_value_and_what_to_give(values, message):
    with pytest.raises(InputError) as caught:
        Run.parse(values)
    assert describe(caught.value, as_flag) == message


def test_the_json_schema_has_the_help_and_the_range():
    schema = Run.model_json_schema()
    assert schema["properties"]["method"]["enum"] == ["lora", "full"]
    rank = schema["$defs"]["Section"]["properties"]["rank"]
    assert (rank["description"], rank["anyOf"][0]) == ("A size.", {"type": "integer", "minimum": 1, "maximum": 8})


@dataclass(frozen=True)
class Toy:
    batch_size: Annotated[int, Option("Images at once.", ge=1)] = 1
    files: Annotated[tuple[str, ...], Option("Inputs.", keyword="file", given_as=Repeatable[str], parse=tuple)] = ()

    def __post_init__(self):
        check_values(self)


def test_a_dataclass_is_built_from_its_keywords():
    keywords = keywords_of(Toy)
    given = keywords.from_keywords(file=Path("a\udcff.png"), batch_size=None).given()
    assert given == {"file": ["a\udcff.png"]}
    assert take(Toy, given) == Toy(files=("a\udcff.png",))
    assert given == {}
    with pytest.raises(TypeError, match="the nearest is 'file'"):
        keywords.from_keywords(files=[])
    for build in (Toy, keywords.from_keywords):
        with pytest.raises(InputError) as caught:
            build(batch_size=0)
        assert describe(caught.value, as_flag) == "--batch-size is 0; give a finite number, 1 or more"
