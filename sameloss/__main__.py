"""`python -m sameloss` is the `sameloss` command."""

import sys

from sameloss.suite.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
