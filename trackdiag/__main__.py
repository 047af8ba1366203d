import sys

from trackdiag.cli import main

if __name__ == "__main__":
    sys.exit(main())
