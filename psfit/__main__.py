"""``python -m psfit``."""

import sys

from psfit.cli import main

sys.exit(main())
