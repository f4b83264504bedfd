"""A right trainer of 20 MB on the test device. It logs the bytes that go to the host in each step.

Its own saves do not count. Arguments: the framework, the folder, and the log.
"""

import importlib
import sys
from pathlib import Path

name, path, log = sys.argv[1], Path(sys.argv[2], "state"), Path(sys.argv[3])
framework, is_torch = importlib.import_module(name), name == "torch"
sent_to_host = importlib.import_module(f"{name}_testdevice").sent_to_host
(framework.set_default_device if is_torch else framework.set_device)("testdevice:0")
(framework.manual_seed if is_torch else framework.seed)(0)
model = framework.nn.Sequential(*(framework.nn.Linear(1024, 1024) for _ in range(5)))
if is_torch:
    optimizer = framework.optim.AdamW(model.parameters(), 1e-4)
else:
    optimizer = framework.optimizer.AdamW(1e-4, parameters=model.parameters())
parts, done = {"model": model, "optimizer": optimizer}, 0
if path.exists():
    saved = framework.load(str(path), **({"map_location": "cpu"} if is_torch else {}))
    done = saved["step"]
    for key, part in parts.items():
        (part.load_state_dict if is_torch else part.set_state_dict)(saved[key])

counted = sent_to_host()[0]
for step in range(done + 1, 30):
    output = model(framework.full([2, 1024], step / 10))
    (output * output).mean().backward()
    optimizer.step()
    optimizer.zero_grad() if is_torch else optimizer.clear_grad()
    with log.open("a") as lines:
        print(sent_to_host()[0] - counted, file=lines)
    if step % 4 == 0:
        state = {key: part.state_dict() for key, part in parts.items()}
        framework.save(state | {"step": step}, str(path))
    counted = sent_to_host()[0]
