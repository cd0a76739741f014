"""The program refuses to run from a dirty git tree, as experiment managers do."""

import subprocess
import sys

subprocess.run(
    "git init -q . && echo x > a.txt && git add a.txt && git -c user.name=a -c user.email=a@b commit -qm x",
    shell=True,
)
status = subprocess.run(["git", "status", "--porcelain"], capture_output=True, text=True).stdout
print(f"dirty: {status}" if status else "clean")
sys.exit(bool(status))
