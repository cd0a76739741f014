"""A program closes every inherited descriptor, as daemons do, then opens many files; they must hold
only its bytes.
"""

import os
import time

os.closerange(3, 4096)
files = [open(f"shard{n}", "wb", buffering=0) for n in range(900)]
time.sleep(3)
for file in files:
    file.write(b"x")
    file.close()
print({os.path.getsize(file.name) for file in files})
