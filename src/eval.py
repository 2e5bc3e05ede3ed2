"""The same as `voltrl eval`."""

import sys

from voltrl.cli.main import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
