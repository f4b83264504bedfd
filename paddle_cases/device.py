"""All that differs between a CPU and a GPU, apart from the transport."""

import importlib
from contextlib import suppress

import paddle

from sameloss.suite.worker.place import Place
from sameloss.suite.worker.trainer import Unsupported

# What a rank would otherwise import for itself, some of it only on first use.
WARM_MODULES = (
    "paddle.distributed.auto_parallel.fully_shard_fusion",
    "paddle.distributed.fleet",
    "paddle.optimizer.fusion_utils",
    "sameloss.paddle_cases.trainer",
)


def version() -> str:
    release = str(paddle.__version__)
    return f"{release}+{paddle.version.commit[:7]}" if release == "0.0.0" else release  # a nightly


def built_for_gpu() -> bool:
    return bool(paddle.is_compiled_with_cuda())


def gpu_names() -> list[str]:
    cuda = paddle.device.cuda
    return [cuda.get_device_name(index) for index in range(cuda.device_count())]


def warm_up() -> None:
    for name in WARM_MODULES:
        with suppress(ImportError):  # a rank that needs it will say so
            importlib.import_module(name)
    with suppress(Exception):  # it only saves time, and another version may lack what it uses
        if not built_for_gpu() and paddle.get_device() == "cpu":  # no driver may start here
            importlib.import_module("sameloss.paddle_cases.rehearsal").rehearse()


def prepare(place: Place) -> None:
    paddle.set_device("cpu" if place.gpu is None else f"gpu:{place.gpu}")
    if place.gpu is not None:
        paddle.set_flags({"FLAGS_cudnn_deterministic": True, "FLAGS_embedding_deterministic": 1})
        paddle.base.core.set_cublas_switch(False)  # TF32
        paddle.base.core.set_cudnn_switch(False)


def require_precision(place: Place, precision: str) -> None:
    """On an older GPU, `paddle.amp` would go on in fp32."""
    if place.gpu is not None:
        needed = {"bf16": 8, "fp16": 7}[precision]
        major, minor = paddle.device.cuda.get_device_capability()
        if major < needed:
            raise Unsupported(
                f"Paddle's {precision} needs compute capability {needed}.0, "
                f"and this GPU has {major}.{minor}"
            )


def random_state(place: Place) -> bytes:
    """Of the generator that dropout draws from."""
    _, *state = paddle.get_rng_state()[place.gpu or 0].__getstate__()
    return repr(state[:2]).encode() + b"".join(bytes(engine) for engine in state[2:])
