"""Embeds every image under a folder with a pretrained model. Needs the extra `transformers`.

    python examples/embed_folder.py DIR embeddings.npz [--model facebook/dinov2-small]

The file gets `paths` and `embeddings`, with a row for each image that could be decoded. The model
must have a pooled output, as DINOv2, ConvNext, ResNet, CLIP and SigLIP have.
"""

import argparse
import sys

import numpy as np
import torch
from tqdm import tqdm
from transformers import AutoImageProcessor, AutoModel

import warmpix
from warmpix.sources.folders import Search
from warmpix.torch import Processor


@torch.inference_mode()
def embed(paths, processor, model, batch_size):
    embed_images = getattr(model, "get_image_features", model)  # CLIP and SigLIP also take text
    kept, embeddings = [], []
    with tqdm(total=len(paths), unit="image") as progress:
        for first in range(0, len(paths), batch_size):
            some = paths[first : first + batch_size]
            inputs, batch = processor.batch(some, on_error="skip")
            for index, error in batch.errors.items():
                progress.write(f"skipped {some[index]}: {error}", file=sys.stderr)
            if batch.indices:
                kept += [some[index] for index in batch.indices]
                embeddings.append(embed_images(**inputs).pooler_output.flatten(1).float().cpu())
            progress.update(len(some))
    return kept, embeddings


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("out")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name or a folder")
    parser.add_argument("--batch-size", type=int, default=64)
    args = parser.parse_args()

    paths = Search().images_under(args.folder)
    # Each image is needed once, so a small cache will do.
    with warmpix.Engine(cache_size="256MiB") as engine:
        processor = Processor(AutoImageProcessor.from_pretrained(args.model), engine)
        model = AutoModel.from_pretrained(args.model).to(engine.device)
        kept, embeddings = embed(paths, processor, model, args.batch_size)
    if not kept:
        sys.exit(f"no image under {args.folder} could be decoded")
    np.savez(args.out, paths=kept, embeddings=torch.cat(embeddings).numpy())


if __name__ == "__main__":
    try:
        main()
    except warmpix.WarmpixError as error:
        sys.exit(str(error))
