from gpuhal.cli import main

raise SystemExit(main())
