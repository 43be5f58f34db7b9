"""Sample recordings, and ways to replay them."""

from pathlib import Path

import pytest

import gpuhal

SAMPLES = Path(__file__).parents[1] / "replay/samples"
MIB = 1 << 20


def sample(name):
    return (SAMPLES / name).read_text(encoding="utf-8")


def edited(name, old, new):
    text = sample(name)
    assert old in text
    return text.replace(old, new, 1)


def save(folder, content, name="recording"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def replayed(argument):
    with gpuhal.open(f"mock:{argument}") as host:
        return host.snapshot()


def machine(snapshot):
    return snapshot.devices, snapshot.links


def refusal(argument):
    """The message with which a recording is refused."""
    with pytest.raises(gpuhal.InputError) as caught:
        gpuhal.open(f"mock:{argument}").close()
    message = str(caught.value)
    assert message.isprintable()
    return message


def link_between(snapshot, a, b):
    ids = {snapshot.devices[a].id, snapshot.devices[b].id}
    (link,) = (link for link in snapshot.links if {link.a, link.b} == ids)
    return link.path, link.direct_links
