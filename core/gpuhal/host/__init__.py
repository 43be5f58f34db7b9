"""Plugin discovery, the host and its devices, and isolation. See `gpuhal.open`."""
