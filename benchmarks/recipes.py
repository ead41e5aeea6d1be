"""Training pipelines as their users write them. Each imports what it needs."""

SIDE, SMALL_SIDE, SMALL_CROPS = 224, 96, 8
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def rand_augment(side=SIDE):
    """timm's usual recipe for ImageNet."""
    from timm.data import create_transform

    return create_transform(
        side,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )


def crop_and_flip(side=SIDE):
    from torchvision import transforms as T

    steps = [T.RandomResizedCrop(side), T.RandomHorizontalFlip()]
    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])


def multi_crop():
    """DINO's views: two large crops and eight small ones."""
    from torchvision import transforms as T

    def view(side, scale, blur, solarize=0):
        steps = [
            T.RandomResizedCrop(side, scale, interpolation=T.InterpolationMode.BICUBIC),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(9, (0.1, 2))], blur),
            *[T.RandomSolarize(128, solarize)] * bool(solarize),
        ]
        return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])

    large = [view(SIDE, (0.4, 1), 1), view(SIDE, (0.4, 1), 0.1, 0.2)]
    return large + [view(SMALL_SIDE, (0.05, 0.4), 0.5)] * SMALL_CROPS


def endless_shards(shards, transform):
    """(transform(file), label), round and round. Each worker reads shards of its own."""
    import webdataset

    dataset = webdataset.WebDataset(shards, shardshuffle=False)
    return dataset.to_tuple("jpg", "cls").map_tuple(transform, int).repeat()
