"""The blocks of docs/moving-from-acme.md. Tests and benchmarks run the text that users copy."""

import re
from pathlib import Path

_TEXT = (Path(__file__).parents[2] / "docs" / "moving-from-acme.md").read_text(encoding="utf-8")
_FLAGS = re.DOTALL | re.MULTILINE

IMPORTS, CONVERTER, SWITCH, BUILDERS = re.findall(
    r"^<!-- tested in tests/acme -->\n```python\n(.*?)^```", _TEXT, _FLAGS
)
(STRUCTURED_TABLES,) = re.findall(r"^```yaml\n(.*?)^```", _TEXT, _FLAGS)


def run(*blocks):
    namespace = {}
    for block in blocks:
        exec(compile(block, "docs/moving-from-acme.md", "exec"), namespace)
    return namespace


on_replaysvc = run(SWITCH)["on_replaysvc"]
