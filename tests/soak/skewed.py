"""The `ska` command on a soak clock. A server's workers import this module too."""

import sys

from ska.cli import main
from tests.soak import clock

clock.follow()

if __name__ == "__main__":
    sys.exit(main())
