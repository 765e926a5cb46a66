"""``python -m dt_dist``."""

import sys

from ._core.optional import require

if __name__ == "__main__":
    try:
        require("The command", "_commands")
    except ImportError as error:
        sys.exit(str(error))
    from ._commands.cli import main

    sys.exit(main())
