import os
from functools import partial
from importlib.util import find_spec

import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available() and find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    from triton.runtime.interpreter import InterpretedFunction

    from support.sanitizer import Sanitizer

    def call(function, *arguments, slowly=InterpretedFunction.__call__, **options):
        """The interpreter patches `tl` again at every call, which takes most of its time. A launch has done so."""
        run = function.rewrite() if function.fn.__module__.startswith("lorakeet") else partial(slowly, function)
        return run(*arguments, **options)

    InterpretedFunction.__call__ = call
    Sanitizer().install()
