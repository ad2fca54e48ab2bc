import sys

from mappo.cli import main

sys.exit(main())
