"""Replays a recorded machine: a gpuhal snapshot, `nvidia-smi -q -x` or `nvidia-smi topo -m`."""

from gpuhal_mock.replay.opening import open_if_recording

__all__ = ["open_if_recording"]
