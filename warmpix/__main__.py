import sys

from warmpix.cli import main

sys.exit(main())
