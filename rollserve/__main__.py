import sys

from rollserve.cli import main

sys.exit(main())
