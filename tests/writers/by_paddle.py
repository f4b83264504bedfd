"""`paddle.save` and the flex checkpoint, in every type that they write."""

import inspect
import pickle

import numpy as np
import paddle
import paddle.distributed as dist
from loaded import OUT, note

TYPES = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
]
TABLE = np.linspace(-9, 9, 35, dtype="float32").reshape(7, 5)


def of_types(names):
    return {n: paddle.to_tensor(abs(TABLE) if "u" in n else TABLE).astype(n) for n in names}


paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(200, 300), paddle.nn.BatchNorm1D(300))
scheduler = paddle.optimizer.lr.StepDecay(0.1, 3)
optimizer = paddle.optimizer.AdamW(scheduler, parameters=model.parameters())
model(paddle.randn([5, 200])).square().sum().backward()
optimizer.step()
nested = {"model": model.state_dict(), "step": 7, "rng": paddle.get_rng_state()}
for name, state, protocol, facts in (
    ("types.pdparams", of_types([*TYPES, "complex64", "complex128"]), 4, {}),
    ("model.pdparams", model.state_dict(), 4, {"parameters": 61500, "state": ["weights"]}),
    ("protocol-2.pdparams", model.state_dict(), 2, {}),
    ("model.pdopt", optimizer.state_dict(), 4, {"state": ["optimizer", "scheduler"]}),
    ("nested.pdparams", nested, 4, {"step": 7, "state": ["weights", "generators"]}),
):
    paddle.save(state, str(OUT / name), protocol)
    note(name, {"": paddle.load(str(OUT / name))}, **facts)

(OUT / "binary").mkdir()
for dtype, tensor in of_types([*TYPES, "complex64"]).items():
    paddle.save(tensor, str(OUT / f"binary/{dtype}.pdtensor"), use_binary_format=True)
note("binary", {f"{dtype}/": {"0": t} for dtype, t in of_types([*TYPES, "complex64"]).items()})
paddle.jit.save(model[0], str(OUT / "jit/model"), [paddle.static.InputSpec([1, 200])])
note("jit/model.pdiparams", {"": {"0": model[0].bias, "1": model[0].weight}})
if not paddle.__version__.startswith("3.2."):  # which cannot pickle a parameter
    (OUT / "dumped.pkl").write_bytes(pickle.dumps(model.state_dict()))

HAS_SAFETENSORS = "safetensors" in inspect.signature(dist.save_state_dict).parameters
for name, options in [("flex", {})] + [
    ("flex-safetensors", {"safetensors": True})
] * HAS_SAFETENSORS:
    types = TYPES[:4] if options else TYPES  # Paddle cannot load the others from safetensors
    dist.save_state_dict(state := of_types(types), str(OUT / name), **options)
    if not (options and paddle.__version__ == "3.3.0"):  # it looks for a .distcp, and raises
        state = {key: paddle.zeros([7, 5]).astype(key) for key in types}
        dist.load_state_dict(state, str(OUT / name), **options)
    note(name, {"": state})
