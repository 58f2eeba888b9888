from afdserve.cli import main

raise SystemExit(main())
