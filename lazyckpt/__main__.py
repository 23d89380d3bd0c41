from lazyckpt._cli.main import main

raise SystemExit(main())
