"""The command line: flags in, and text or one JSON object out. The work itself lives in the packages below.

Each command is a module of its name with one function, `command`, which `app` registers. It imports its work only
when it runs, so `--help` never loads PyTorch. Results go to standard output and progress to standard error.

- `options` declares flags and has those that commands share, `own_model` those for a model, and `output` prints.
- `status` turns every failure into a message and an exit status.
- `process` tunes the process, which nothing but the command line may do.
"""
