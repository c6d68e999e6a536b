from kvcompat_migrate.cli import main

raise SystemExit(main())
