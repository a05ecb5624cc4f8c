"""Makes a job's `shared` paths look like one disk, by copying each finished save between the keepers.

An attempt's first member is the `leader`. It asks every `member` what has changed, and what the `script` has told it.
`finished` decides when that is a whole save, and everyone then adopts it. Each member's `store` holds its saves apart
from the `workdir`, where the script may be overwriting them. `transfer` brings files from store to store.
"""
