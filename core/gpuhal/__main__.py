from gpuhal.cli._main import program

raise SystemExit(program())
