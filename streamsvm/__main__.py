"""`python -m streamsvm` is the `streamsvm` command."""

import sys

from streamsvm.cli import main

if __name__ == "__main__":
    sys.exit(main())
