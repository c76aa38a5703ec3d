"""The callback through which a long job reports its progress."""

from collections.abc import Callable

type ProgressCallback = Callable[[int, int, str], None]  # the work done, the total and a text. It raises to cancel.
