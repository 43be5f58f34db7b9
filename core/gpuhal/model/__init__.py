"""Records, enums, errors and catalogues. No I/O. The public names are those in `gpuhal`."""
