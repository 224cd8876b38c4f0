"""Hyperalignment of multi-subject fMRI at any scale.

The names in `__init__.pyi` are the public interface. Each is imported when first used.
"""

import lazy_loader

from dhyper._version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
