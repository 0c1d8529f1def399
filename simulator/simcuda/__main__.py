"""`python -m simcuda ARGUMENTS` runs `python ARGUMENTS`, and every Python that it starts, on the simulated devices."""

import os
import sys

from .children import child_environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], child_environment())
