"""Trains a ResNet on copies of the JPEGs in FOLDER, and compares ways to feed it."""

import argparse

from benchmarks.training import feeds, recipe, unchanged

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--recipe", action="store_true", help="rate and loss with timm's recipe")
    add("--run", action="store_true", help="ResNet-50 on four cores, under `warmpix run`")
    add = parser.add_argument_group("with --recipe or --run").add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the code out")
    add("--batch", type=int, default=256, help="for the rate; the curves take a quarter of it")
    add("--side", type=int, default=224)
    add("--files", type=int, default=5120)
    add("--steps", type=int, default=30, help="in each timed round")
    add("--curve-steps", type=int, default=200)
    args = parser.parse_args()
    if args.recipe:
        recipe.main(args)
    elif args.run:
        unchanged.main(args)
    else:
        feeds.main(args.folder)
