"""`check --record` and `check --baseline`: compares a run with one that is stored in a file."""
