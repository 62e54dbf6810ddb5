"""Cell states and gene patterns in expression data."""

import lazy_loader

__version__ = "0.3.0"

# The public names are listed in __init__.pyi and load on first use, which keeps `exprmix --help` quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
