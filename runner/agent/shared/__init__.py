"""Makes a job's `shared` paths look like one disk, by copying each finished save between the keepers.

An attempt's first member is the `leader`. It asks every `member` what has changed, lets `rules` pick what is finished,
and has everyone adopt the result as the next save. Each member's `store` holds its newest save whole, apart from the
`workdir`, where the script may be overwriting it. `transfer` brings files from store to store.
"""
