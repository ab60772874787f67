"""The build hook: copies the root modules and scripts/ into the wheel's `icdt`, and rewrites their imports."""

import re
import shutil
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT_MODULES = ("model", "data", "prompt", "train", "evaluate")


def rewrite_imports(source: str) -> str:
    names = "|".join([*ROOT_MODULES, "scripts"])
    source = re.sub(rf"^( *)import ({names})$", r"\1from icdt import \2", source, flags=re.MULTILINE)
    return re.sub(rf"^( *)from ({names})\b", r"\1from icdt.\2", source, flags=re.MULTILINE)


class BuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        root, self.temporary_directory = Path(self.root), Path(tempfile.mkdtemp())
        if version == "editable":  # this puts the checkout itself on the path
            return
        scripts = {*root.glob("scripts/*.py")} - {root / "scripts/build_hook.py"}
        for path in [*(root / f"{name}.py" for name in ROOT_MODULES), *root.glob("icdt/**/*.py"), *sorted(scripts)]:
            relative_path = path.relative_to(root).as_posix().removeprefix("icdt/")
            temporary_path = self.temporary_directory / relative_path.replace("/", ".")
            temporary_path.write_text(rewrite_imports(path.read_text("utf-8")), "utf-8")
            build_data["force_include"][str(temporary_path)] = f"icdt/{relative_path}"

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        shutil.rmtree(self.temporary_directory)
