"""One adapter for each way in which Paddle splits a model. Each says what this rank holds."""
