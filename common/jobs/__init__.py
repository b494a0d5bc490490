"""--run_on: runs the whole command on a remote host, over ssh. Nothing here imports TensorFlow.

`entry` turns a command into a `Job`, and `session` starts it and follows it to its end. `plan`
decides which files the job gets, `packages` what its environment needs, and `mirror` copies the
files both ways. `connection` talks to the code in `remote`, which runs on the remote host.
"""
