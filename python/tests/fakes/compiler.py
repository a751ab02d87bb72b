"""A slow compiler that counts its runs, and whose output is incomplete until it ends."""

import os
import sys
import time
from pathlib import Path

with open(os.environ["FAKE_COMPILER_LOG"], "a") as log:
    print(*sys.argv[1:], file=log)
output = Path(sys.argv[sys.argv.index("-o") + 1])
output.write_bytes(b"half a library")
time.sleep(float(os.environ.get("FAKE_COMPILER_SECONDS", 0)))
output.write_bytes(Path(os.environ["FAKE_SHIM"]).read_bytes())
