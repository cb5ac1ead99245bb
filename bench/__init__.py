"""semiopen-bench: how much of a partly secured LLM can its customer copy?

The public API is `__all__`, as `__init__.pyi` lists it. Each name is imported when it is first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
