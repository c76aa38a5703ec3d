"""Development scripts for the Makefile and the tests. They are not part of the installed pack."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
