"""The `ddit` command, from any folder and with any Python, the Windows portable build's included."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).absolute().parent))  # an embedded Python adds no folder by itself
    from ddit_core.cli import main

    main()
