import sys

from pytest_zero3.cli import main

if __name__ == "__main__":
    sys.exit(main())
