import json
from pathlib import Path
from typing import NamedTuple

import pytest

from gpuhal.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def row(self, *start):
        """The words of the first line that starts with these."""
        rows = (line.split() for line in self.out.splitlines())
        return next(row for row in rows if tuple(row[: len(start)]) == start)


@pytest.fixture(autouse=True)
def _plain_surroundings(monkeypatch, tmp_path):
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setenv("GPUHAL_SYSFS_ROOT", str(tmp_path / "sys"))


@pytest.fixture
def cli(capsys):
    """Run the command in this process, which is quick, with its output in a pipe."""

    def run(*words):
        try:
            code = main([*words, "--in-process"])
        except SystemExit as ending:
            code = ending.code
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def odd(install_plugin):
    """Gives the spelling of the plugin in support/odd.py, with devices of these names."""
    install_plugin("odd", (Path(__file__).parent.parent / "support/odd.py").read_text())
    return lambda *names: f"odd:{json.dumps(names)}"


@pytest.fixture
def broken(install_plugin):
    """An automatic plugin whose driver is there and refuses to start."""
    source = """
        import gpuhal
        from gpuhal import sdk

        @sdk.hookimpl
        def gpuhal_describe():
            return sdk.PluginInfo(vendor="broken", api=(1, 0))

        @sdk.hookimpl
        def gpuhal_open(argument):
            raise gpuhal.DriverError("library and kernel module differ")
    """
    return install_plugin("broken", source)
