"""Reading and writing replay.yaml."""

from __future__ import annotations

import os

import pydantic

from replaysvc.errors import SpecError
from replaysvc.specs.model import Config


def load(path: str | os.PathLike[str]) -> Config:
    """Reads a replay.yaml. Raises SpecError with the file and line of each mistake."""
    from replaysvc.specs import yaml_text

    try:
        with open(path, "rb") as file:
            root, _ = yaml_text.parse(yaml_text.decode(file.read()))
        return Config.model_validate(root.value)
    except (OSError, yaml_text.UnreadableYaml, pydantic.ValidationError) as error:
        raise SpecError(f"{path}: {error}") from None
