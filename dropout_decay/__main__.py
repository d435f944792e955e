import sys

from dropout_decay.cli.main import main

sys.exit(main())
