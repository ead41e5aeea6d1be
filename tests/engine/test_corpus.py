"""Real files, when WARMPIX_CORPUS names a folder of them."""

import pytest

from tests.support.images import assert_same, corpus, reference

# Its manifest row names only the EXIF, but its scan is damaged too: libjpeg warns of it.
DAMAGED_SCAN = "pillow_hopper_bad_exif.jpg"
# Pillow refuses it, but only the last byte of its end marker is missing.
LACKS_ONLY_ITS_END = "pillow_truncated_jpeg.jpg"


def is_ours(row):
    kinds = row.get("kinds", "baseline")
    huffman = kinds.startswith(("baseline", "extended-sequential", "progressive"))
    is_sound = "incomplete-progression" not in kinds and row["file"] != DAMAGED_SCAN
    return (huffman and is_sound) or row["data"].startswith(b"\x89PNG")


@pytest.mark.parametrize("folder", ["conformance", "photos", "large", "web"])
def test_corpus_equals_pillow_on_miss_and_hit(open_engine, device, folder):
    rows = corpus(folder)
    engine = open_engine(device, "1GiB")
    readable = [row for row in rows if row.get("pillow_result", "ok") == "ok"]
    missed = engine.read([row["data"] for row in readable])
    assert engine.stats()["decodes"] == len(readable)
    for row, copy in zip(readable, missed, strict=True):
        expected = reference(row["data"])
        assert_same(copy.numpy(), expected, f"on a miss of {row['file']}")
        with engine.get(row["data"]) as hit:
            assert hit.cached
            assert_same(hit.numpy(), expected, f"on a hit of {row['file']}")
        ours = device != "cpu" and is_ours(row)
        assert hit.decoder == ("cuda" if ours else "pillow"), row["file"]


def test_what_pillow_refuses_gets_a_named_error(engine):
    rows = [row for row in corpus("conformance") if row["pillow_result"] != "ok"]
    for row, result in zip(rows, engine.add([row["data"] for row in rows]), strict=True):
        if row["file"] == LACKS_ONLY_ITS_END:
            assert_same(engine.get(result.key).numpy(), reference(row["data"] + b"\xd9"))
        elif "truncated" in row["kinds"]:
            assert result.error.code == "truncated"
        elif "junk-between-markers" in row["kinds"]:
            assert result.error.code == "corrupt"
        else:
            assert result.error.code == "unsupported", row["file"]
