"""replaysvc schema"""

from __future__ import annotations

import json


def command() -> None:
    """Print the JSON Schema of replay.yaml, for editors."""
    from replaysvc.config.schema import json_schema

    print(json.dumps(json_schema(), indent=2))
