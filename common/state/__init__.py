"""One model of training state, for the suite, `check` and the checkpoint tools."""
