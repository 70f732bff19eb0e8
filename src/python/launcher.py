#!python
"""The `nybble` command of a wheel. The program lies in the package, from where it finds the wheel's libraries."""

import importlib.util
import os
import signal
import sys

package = importlib.util.find_spec("nybble")
if package is None or package.origin is None:
    sys.exit("error: the Python package nybble is gone")
# Python ignores these, and the program would inherit that.
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
os.execv(package.origin.removesuffix("__init__.py") + "bin/nybble", sys.argv)
