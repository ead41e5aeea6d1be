"""Resizes or embeds the images of WebDataset shards with Ray Data, on one machine or many.

    python examples/ray_data.py resize shards/ small/ --fit 512
    python examples/ray_data.py embed s3://bucket/shards s3://bucket/vectors --address auto

`resize` writes shards with each sample's image as a JPEG, and its other members as they were.
`embed` writes Parquet files with the columns shard, key and embedding. Samples that fail are left
out, and listed as JSON lines in the folder OUT/_failures. Needs the extra `cluster`, and for
`embed` also `transformers`.
"""

import argparse
import itertools
import math
import os
import pickle
import sys
import tarfile

import pyarrow as pa

import warmpix
from warmpix.cluster import embedded
from warmpix.cluster.config import ClusterConfig
from warmpix.sources.tar import TarReader

ROWS_AT_ONCE = 64
IMAGES = "jpg", "jpeg", "png", "webp", "avif"  # a sample's image is the first of these that it has


def samples_of(shard, file, failures):
    """Yields each sample's key and its members by suffix, and adds to `failures` what is lost.

    Ray's own reader stops the job at a damaged shard, and may take a cut one for whole.
    """
    key, members = None, {}
    try:
        for member in (reader := TarReader(shard, file)):
            if member.kind == tarfile.DIRTYPE:
                continue
            path = member.name.encode(errors="backslashreplace").decode()  # Arrow takes only UTF-8
            folder, slash, name = path.lstrip("/").rpartition("/")
            stem, _, suffix = name.partition(".")
            if not stem:  # hidden, as what macOS adds
                continue
            if member.hazard or member.is_link or not suffix or path != member.name:
                detail = member.hazard or "it is a link, or its name is no UTF-8 with an extension"
                failures.append(failure(shard, folder + slash + stem, suffix, "bad_member", detail))
                continue
            if members and (folder + slash + stem != key or suffix in members):
                yield key, members
                members = {}
            key, members[suffix] = folder + slash + stem, reader.read()
    except warmpix.SourceError as error:  # the sample in hand may lack members
        failures.append(failure(shard, key or "", "", error.code, str(error)))
    else:
        if members:
            yield key, members


def failure(shard, key, suffix, code, detail):
    return {"shard": shard, "key": key, "suffix": suffix, "code": code, "detail": detail}


def to_row(shard, key, members):
    """Gives all samples the same columns, whatever members they have."""
    suffixes = {suffix.lower(): suffix for suffix in sorted(members)}  # jpg wins over JPG
    suffix = next((suffixes[name] for name in IMAGES if name in suffixes), "")
    row = {"shard": shard, "key": key, "suffix": suffix, "image": members.pop(suffix, b"")}
    return row | {"others": pickle.dumps(members)}


def read_shards(paths, bad_rows):
    import ray

    class Shards(ray.data.datasource.FileBasedDatasource):
        def _read_stream(self, file, path):
            failures = []
            rows = (to_row(path, *sample) for sample in samples_of(path, file, failures))
            while some := list(itertools.islice(rows, ROWS_AT_ONCE)):
                yield pa.Table.from_pylist(some)
            ray.get(bad_rows.add.remote(failures))

    return ray.data.read_datasource(Shards(paths, file_extensions=["tar", "tar.gz", "tgz"]))


def to_sample(row):
    return {"__key__": row["key"], "jpg": row["image"], **pickle.loads(row["others"])}


class BadRows:
    """Collects the failures of all actors. A batch that Ray runs again adds nothing."""

    def __init__(self):
        self.rows = {}

    def add(self, rows):
        self.rows |= {(row["shard"], row["key"], row["suffix"]): row for row in rows}

    def get(self):
        return [self.rows[place] for place in sorted(self.rows)]


class Actor:
    """Has an engine for as long as the job runs. Ray shows it only its own GPU."""

    def __init__(self, args, bad_rows):
        self.args, self.bad_rows = args, bad_rows
        # Each image is needed once, so a small cache will do.
        self.engine = warmpix.Engine(
            "cuda:0" if args.gpus else "cpu", "256MiB", pillow_threads=math.ceil(args.cpus)
        )

    def report(self, batch, errors):
        import ray

        rows = batch.select(["shard", "key", "suffix"]).to_pylist()
        for index, error in errors.items():
            detail = str(error) if rows[index]["suffix"] else f"it has no {', '.join(IMAGES)}"
            rows[index] |= {"code": error.code, "detail": detail}
        if errors:
            ray.get(self.bad_rows.add.remote([rows[index] for index in errors]))


class Resize(Actor):
    def __call__(self, batch):
        images, transform = batch["image"].to_pylist(), warmpix.Transform(fit=self.args.fit)
        files = self.engine.encode(images, transform, self.args.quality, on_error="skip")
        self.report(batch, files.errors)
        if files:
            kept = batch.select(["key", "others"]).take(files.indices)
            yield kept.append_column("image", pa.array(files, pa.large_binary()))


class Embed(Actor):
    def __init__(self, args, bad_rows):
        from transformers import AutoImageProcessor, AutoModel

        from warmpix.torch import Processor

        super().__init__(args, bad_rows)
        self.processor = Processor(AutoImageProcessor.from_pretrained(args.model), self.engine)
        model = AutoModel.from_pretrained(args.model).to(self.engine.device).requires_grad_(False)
        self.embed = getattr(model, "get_image_features", model)  # CLIP and SigLIP also take text

    def __call__(self, batch):
        inputs, made = self.processor.batch(batch["image"].to_pylist(), on_error="skip")
        self.report(batch, made.errors)
        if made.indices:
            vectors = self.embed(**inputs).pooler_output.flatten(1).float().cpu().numpy()
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            kept = batch.select(["shard", "key"]).take(made.indices)
            yield kept.append_column("embedding", column)


def run(args):
    """Runs the job on the Ray that this process has joined, and returns the bad rows."""
    import ray

    offered = ray.cluster_resources()
    args.actors = args.actors or int(offered.get("GPU", 1))
    args.gpus = min(1, math.floor(100 * offered.get("GPU", 0) / args.actors) / 100)
    args.cpus = min(4, offered["CPU"] / 2 / args.actors)  # the others read and write
    args.cpus = math.floor(args.cpus) or round(args.cpus, 3)
    bad_rows = ray.remote(num_cpus=0)(BadRows).remote()

    rows = read_shards(args.shards, bad_rows).map_batches(
        Resize if args.job == "resize" else Embed,
        fn_constructor_args=(args, bad_rows),
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        num_gpus=args.gpus,
        num_cpus=args.cpus,
        batch_size=args.batch_size,
        batch_format="pyarrow",
    )
    # A second run's files would get new names, and so repeat the first's rows.
    if args.job == "resize":
        rows.write_webdataset(args.out, encoder=to_sample, mode=ray.data.SaveMode.ERROR)
    else:
        rows.write_parquet(args.out, mode=ray.data.SaveMode.ERROR)
    if failures := ray.get(bad_rows.get.remote()):
        ray.data.from_items(failures, override_num_blocks=1).write_json(args.failures)
    return failures


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("job", choices=["resize", "embed"])
    add("shards", help="a shard or a folder of them: a path, or a URI such as s3://bucket/shards")
    add("out", help="a new folder, likewise")
    add("--address", default=os.environ.get("RAY_ADDRESS"), help="of a Ray cluster to join")
    add("--actors", type=int, help="by default, one for each GPU")
    add("--batch-size", type=int, default=256)
    add("--fit", type=int, default=512, help="the longest side that resize leaves")
    add("--quality", type=int, default=90)
    add("--model", default="facebook/dinov2-small", help="a name, or a folder on every machine")
    args = parser.parse_args(words)
    args.failures = f"{args.out.rstrip('/')}/_failures"
    return args


def main():
    args = parse()
    if args.address:
        import ray

        ray.init(args.address)
    else:  # a Ray on loopback alone. Its variables must be set before Ray is imported.
        embedded.start(ClusterConfig.load(), cpus=max(len(os.sched_getaffinity(0)), 2))
    if failures := run(args):
        sys.exit(f"{len(failures)} failure(s); {args.failures} lists them")


if __name__ == "__main__":
    main()
