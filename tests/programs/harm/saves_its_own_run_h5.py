"""A program saves its results as run.h5, which is also the recorder's default name, and reads them back
later.
"""

import time

import h5py

time.sleep(3)
with h5py.File("run.h5", "w") as file:
    file["losses"] = [3.0, 2.0, 1.0]
time.sleep(3)
with h5py.File("run.h5", "r") as file:
    print(list(file), file["losses"][:].tolist())
