"""Builds the launcher into the wheel, so that an installed package needs no C++ compiler."""

import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LauncherHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # a checkout builds it on first use, and again when its source changes
            return
        sys.path.insert(0, self.root)
        from tuner.runtime.native.build import PACKAGED, compile_launcher

        self._folder = tempfile.TemporaryDirectory()
        library = Path(self._folder.name, PACKAGED.name)
        compile_launcher(library)
        build_data["force_include"][str(library)] = str(PACKAGED.relative_to(self.root))
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
        build_data["pure_python"] = False
