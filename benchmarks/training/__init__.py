"""ResNet-18 training, by how it is fed: python -m benchmarks.training FOLDER [--recipe]

`feeds` compares loaders in one process and in four, and `recipe` trains with timm's augmentation.
"""
