"""The modules that scripts import from SageMaker's toolkits, which their old container had.

Each folder here is imported under its own name, as a top-level package.
"""

import sys
from pathlib import Path


def offer() -> None:
    """They go last on sys.path, so a real toolkit that is installed, or named in requirements.txt, comes first."""
    if (folder := str(Path(__file__).parent)) not in sys.path:
        sys.path.append(folder)
