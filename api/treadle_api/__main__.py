from treadle_api.cli import main

raise SystemExit(main())
