from voltur._tools.cli import main

raise SystemExit(main())
