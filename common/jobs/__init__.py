"""Jobs: --run_on, --submit and `python -m common.jobs`. Nothing here imports TensorFlow.

`entry` turns a command into a `Job`, and `session` starts it and follows it to its end. `plan`
decides which files the job gets, and `packages` what its environment needs. `snapshot` sends the
files, `fetching` brings the results back, and `records` remembers both. `connection` talks to the
code in `remote`, which runs on the job's host.
"""
