"""`python -m snugmem`."""

import sys

from snugmem._command import main

if __name__ == "__main__":
    sys.exit(main())
