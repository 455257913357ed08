"""Points the root package at its siblings: by folder in a source install, by version in a release."""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Siblings(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        def requirement(name: str, folder: str, marker: str = "") -> str:
            source = f" @ {Path(self.root, folder).as_uri()}"
            where = f"=={metadata['version']}" if os.environ.get("MORTICE_RELEASE") else source
            return f"{name}{where} ; {marker}" if marker else f"{name}{where}"

        metadata["dependencies"] = [requirement(**sibling) for sibling in self.config["default"]]
        metadata["optional-dependencies"] = {
            extra: [requirement(**sibling)] for extra, sibling in self.config["extras"].items()
        }
