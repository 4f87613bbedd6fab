"""Everything that spikeproof stores, and the safe ways to read and write it.

- `run`, `audit`, `stress`, `diagnosis` and `study` each name a folder's files and give the fields of its record.
  Every record has a `format` number, and a field that is added has a default, so that older records still open.
- `atomic` writes a file whole or not at all. `folders` guards an output folder: it takes the lock, and refuses to
  replace a file that spikeproof did not write. `outputs` writes reports and exports, and keeps one that was edited.
- `text` reads TOML and `KEY=VALUE` flags, and `settings` checks them and lays one table over another.
- `weights` reads and writes our safetensors files, and `torch_files` reads other people's checkpoints without
  executing a pickle. Only these two need PyTorch.
"""
