"""--run_on: the whole command on another machine, over ssh. Nothing here imports TensorFlow.

`entry` turns a command into a `Job`, and `session` sees it through. `arguments`, `selection` and
`packages` find what the job needs, `mirror` keeps the files of both sides in step, and `link`
carries it all to `far`, which runs on the other machine.
"""
