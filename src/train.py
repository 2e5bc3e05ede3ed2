"""The same as `voltrl train`."""

import sys

from voltrl.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
