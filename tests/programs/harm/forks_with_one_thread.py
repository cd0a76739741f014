"""A program with one thread forks. From Python 3.12 on, a second thread makes that warn."""

import os
import warnings

with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
print("warnings:", [w.category.__name__ for w in seen])
