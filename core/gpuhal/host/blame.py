"""Points a plugin's author at the line that raised."""

import traceback
from pathlib import Path

_GPUHAL, _PYTHON = Path(__file__).parents[1], Path(traceback.__file__).parent
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def place_of(error: BaseException | None) -> str:
    """The last line outside gpuhal and Python's own library that the exception passed through."""
    for frame in reversed(traceback.extract_tb(error.__traceback__) if error else ()):
        path = Path(frame.filename)
        is_python = path.is_relative_to(_PYTHON) and _PACKAGE_FOLDERS.isdisjoint(path.parts)
        if path.is_absolute() and not is_python and not path.is_relative_to(_GPUHAL):
            return f", at {path.parent.name}/{path.name}:{frame.lineno}"
    return ""
