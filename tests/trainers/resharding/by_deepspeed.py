"""DeepSpeed's ZeRO. The first word is the stage, and `bf16` keeps the model in bfloat16.

With `universal` it converts the checkpoint before the load, as another number of ranks needs.
"""

import runpy
import sys

import torch.distributed as dist
from trainers.resharding import job
from trainers.resharding.job import FOLDER, WORDS
from trainers.resharding.model import adam, build, loss_of
from trainers.with_libraries.deepspeed_on_cpu import deepspeed


def convert(source):
    target = source.with_name(f"{source.name}-universal")
    if dist.get_rank() == 0:
        sys.argv[1:] = ["--input_folder", str(source), "--output_folder", str(target)]
        sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        runpy.run_module("deepspeed.checkpoint.ds_to_universal", run_name="__main__")
    dist.barrier()
    return target


with job.forked_ranks():
    model, sizes = build(), {"reduce_bucket_size": 100, "allgather_bucket_size": 100}
    config = {
        "train_batch_size": job.TEXTS,
        "bf16": {"enabled": "bf16" in WORDS},
        "zero_optimization": {"stage": int(WORDS[0]), **sizes},
        "checkpoint": {"load_universal": "universal" in WORDS},
    }
    optimizer = adam(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if job.saved_step():
        saved = job.folder_of(job.saved_step())
        engine.load_checkpoint(FOLDER, (convert(saved) if "universal" in WORDS else saved).name)
        if mapping := getattr(model.norm.weight, "_hp_mapping", None):  # in stages 1 and 2
            where, (master,) = mapping.hp_fragment_address, optimizer.param_groups[0]["params"]
            job.lose_moments(optimizer, master, slice(where.start, where.start + where.numel))
    for step in job.steps(lambda folder: engine.save_checkpoint(FOLDER, folder.name, {}, False)):
        engine.backward(loss_of(engine, job.texts(step)))
        engine.step()
