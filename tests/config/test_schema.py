import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings

from replaysvc.config.schema import json_schema
from tests.config.samples import edited, nest_documents
from tests.config.test_loading import TEXT, VERSION_1, replaced

PUBLISHED = json.loads((Path(__file__).parents[2] / "docs" / "replay.schema.json").read_text())
VALIDATOR = jsonschema.Draft7Validator(PUBLISHED)


def test_the_published_schema_is_current():
    assert json_schema() == PUBLISHED, "run: replaysvc schema > docs/replay.schema.json"
    jsonschema.Draft7Validator.check_schema(PUBLISHED)


@pytest.mark.parametrize(
    "text",
    [
        VERSION_1.read_text(),
        TEXT + "x-shared: {a: 1}\nextras:\n",
        replaced("1000000", "'1_000_000'"),
        replaced("1000000", "1e6"),
        replaced("1000000", "2147483647"),
        replaced("zero_pad", "Zero-Pad"),
        replaced("[17]", "17"),
    ],
    ids=range(7),
)
def test_an_editor_accepts_what_loads(text):
    VALIDATOR.validate(yaml.safe_load(text))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(nest_documents)
def test_an_editor_accepts_any_nest(nest):
    VALIDATOR.validate(edited({"extras": nest}).to_document())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("max_size", "max_sise"),
        ("float32", "float"),
        ("shape", "shap"),
        ("steps: 5", "steps: 0"),
        ("1000000", "2147483648"),
        ("min_size: 1000", "min_size: 2147483648"),
        ("length: 80", "length: 2147483648"),
        ("0.99", "2"),
        ("max_heap", "prioritized"),
        ("mask: true", "mask: 1"),
        ("sampler: max_heap", "episode: {max_length: 5}"),
    ],
)
def test_an_editor_flags_mistakes(old, new):
    assert not VALIDATOR.is_valid(yaml.safe_load(replaced(old, new)))
