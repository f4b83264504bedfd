"""A NumPy trainer that does something to a file outside its folder, after its second step.

Arguments: the folder, and a line of Python in which `out` is that folder.
"""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

from sameloss import probe

out = Path(sys.argv[1])
step, weight = np.load(out / "last.npy") if (out / "last.npy").exists() else (0, 1.0)
while True:
    step, weight = step + 1, weight * 0.9
    probe.step(step, loss=weight)
    if step == 2:
        exec(sys.argv[2], {m.__name__: m for m in (os, shutil, subprocess, threading)} | globals())
    if step % 4 == 0:
        np.save(out / "last.npy", [step, weight])
