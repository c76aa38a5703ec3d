"""One module per model family. Importing a module registers its ModelFamily subclasses."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
