"""replaysvc install-engine"""

from __future__ import annotations

from replaysvc.cli import output
from replaysvc.server.install import runtime
from replaysvc.server.install.folder import EngineFolder


def command() -> None:
    """Install the server's engine now, not at first use. REPLAYSVC_ENGINE_DIR says where."""
    python = runtime.from_engine_folder().python
    ready = f"the engine is ready in {EngineFolder().root}, and runs on {python}"
    output.console().print(output.text(ready), soft_wrap=True)
