from rollserve.worker.djl.testing import *  # noqa: F403
from rollserve.worker.djl.testing import main

__test__ = False  # Its name would make pytest collect it.

if __name__ == "__main__":
    raise SystemExit(main())
