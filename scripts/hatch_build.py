"""A Hatch build hook that bundles the page before a wheel is built."""

import shutil
import subprocess
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PageBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        npm = shutil.which("npm")
        if npm is None:
            raise SystemExit(
                "npm was not found on PATH. Building Playground from source needs Node.js 26 or "
                "later (https://nodejs.org) to bundle the page. A built wheel does not need it."
            )
        subprocess.run([npm, "run", "--silent", "build"], cwd=self.root, check=True)
