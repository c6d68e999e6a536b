from kvcompat.cli.main import main

raise SystemExit(main())
