"""ResNet training, by how it is fed: python -m benchmarks.training FOLDER [--recipe | --run]

`feeds` compares loaders in one process and in four, and `recipe` trains with timm's augmentation.
`unchanged` runs `script` under `warmpix run`.
"""
