"""warmpix beside its peers, in alternating rounds: python -m benchmarks.speed CORPUS

`rows` says what is compared, `inputs` on which files, and `contenders` how each side does it.
`rounds` gives the sides their turns, each in a `process` that runs `worker`. `verdicts` turns their
figures into the JSON, and `tables` that into Markdown.

A new row is a line in `rows`, with one in `inputs.SETS` if it needs other files.
"""
