"""Lets a virtual environment import this Python's packages, after its own."""

import site
import sys
import sysconfig
from pathlib import Path

environment = sys.argv[1]
if Path(sys.prefix).resolve() == Path(environment).resolve():
    sys.exit()  # it is the active one, and keeps what it has borrowed
own = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": environment}))
if not own.is_dir():
    sys.exit(f"sameloss: {environment} was made for another version of Python: remove it")
users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
# addsitedir also reads the .pth files there, by which an editable install is found.
lines = [f"import site; site.addsitedir({each!a})\n" for each in (*users, *site.getsitepackages())]
(own / "sameloss-borrowed.pth").write_text("".join(lines))
