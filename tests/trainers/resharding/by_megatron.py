"""megatron-core's GPT and its distributed checkpoints, with the ranks as `tp` or as `pp`."""


def main():
    from trainers.resharding import job
    from trainers.with_libraries.megatron_on_cpu import Training, checkpoints

    def state(is_loading=False):
        (weights,) = training.weights().values()
        moments = training.optimizer.sharded_state_dict(weights, is_loading=is_loading)
        return {"0": weights, "optimizer": moments}

    with job.forked_ranks():
        training = Training(**{axis: job.RANKS for axis in ("tp", "pp") if axis in job.WORDS})
        if job.saved_step():
            loaded = checkpoints.load(state(is_loading=True), job.folder_of(job.saved_step()))
            training.load_weights(loaded)
            training.optimizer.load_state_dict(loaded["optimizer"])
            if norm := training.chunks[0].decoder.final_layernorm:
                job.lose_moments(training.optimizer.optimizer, norm.weight)
        for step in job.steps(lambda folder: checkpoints.save(state(), folder)):
            training.step(step)


if __name__ == "__main__":  # a save starts a process, which imports this module
    main()
