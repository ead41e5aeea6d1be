"""`Processor` wherever the real one stands."""

import base64
import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.images import picture, save
from tests.support.models import MADE, import_torch, opened
from tests.support.own_data import is_made_ahead

torch = import_torch()
pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")

from tests.support.processors import assert_same_inputs, build, expected_of  # noqa: E402
from warmpix.torch import DataLoader, Processor  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:the device's first batch differs")

TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }} {% endfor %}{% endfor %}"
)


def unread():
    return build("Llava", size={"shortest_edge": 24}, crop_size={"height": 24, "width": 20})


def tiling(backend="torchvision"):
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
    return build("Idefics3", backend, **sizes)


def small_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {word: at for at, word in enumerate(["?", "<pad>", "<image>", "what", "is", "this"])}
    inner = Tokenizer(models.WordLevel(words, "?"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    return tokenizer


def clip():
    return build("CLIP", size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})


def llava():
    return transformers.LlavaProcessor(
        clip(), small_tokenizer(), patch_size=16, chat_template=TEMPLATE
    )


def test_files_of_every_mode_and_kind(engine, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(MADE[4])
    others = [save(picture(1, 40, 30), "WEBP"), save(picture(2, 40, 30).convert("CMYK"))]
    for reference in (unread(), build("Sam2", size={"height": 16, "width": 16}), tiling("pil")):
        expected = expected_of(reference, [*MADE, *others, *[MADE[4]] * 4])
        kinds = [path, str(path), io.BytesIO(MADE[4]), {"bytes": MADE[4], "path": None}]
        got = Processor(reference, engine)(iter([*MADE, *others, *kinds]))
        assert_same_inputs(got, expected, engine.device)


def test_images_that_are_opened_loaded_or_arrays(engine):
    reference, large = unread(), picture(0, 200, 150)
    processor, lazy = Processor(reference, engine), Image.open(io.BytesIO(MADE[4]))
    array = np.array(large)
    others = [large, opened(MADE[7]), array, torch.from_numpy(array).permute(2, 0, 1)]
    expected = reference([Image.open(io.BytesIO(MADE[4])), *others], return_tensors="pt")
    others[-1] = others[-1].to(engine.device)
    assert_same_inputs(processor([lazy, *others]), expected, engine.device)
    assert processor.report() == {"images": 1, "on_host": 0, "reasons": {}}
    assert lazy.tobytes() == Image.open(io.BytesIO(MADE[4])).tobytes()
    assert_same_inputs(processor(large), reference(large, return_tensors="pt"), engine.device)


def test_nested_lists_and_keywords_for_one_call(engine):
    processor, nested = Processor(tiling(), engine), [MADE[:2], [], MADE[2:3]]
    images = [list(map(opened, some)) for some in nested]
    for keywords in ({}, {"do_image_splitting": False}, {"return_row_col_info": True}, {}):
        expected = tiling()(images, return_tensors="pt", **keywords)
        assert_same_inputs(processor(nested, **keywords), expected, engine.device)
    assert processor.report()["on_host"] == 0


@pytest.mark.parametrize("kind", [None, "np"])
def test_other_kinds_of_result(engine, kind):
    expected = expected_of(unread(), MADE[:2], return_tensors=kind)
    got = Processor(unread(), engine).preprocess(MADE[:2], return_tensors=kind)
    assert_same_inputs(got, expected, engine.device)


def test_masks_given_by_place(engine):
    reference = build("Segformer", size={"height": 16, "width": 20})
    masks = [opened(MADE[5]), opened(MADE[5]).rotate(90)]
    expected = reference(list(map(opened, MADE[:2])), masks, return_tensors="pt")
    assert_same_inputs(Processor(reference, engine)(MADE[:2], masks), expected, engine.device)


def test_dtype_exif_and_background(engine):
    got = Processor(unread(), engine, dtype=torch.bfloat16)(MADE[:2])
    assert_same_inputs(got, expected_of(unread(), MADE[:2]).to(torch.bfloat16), engine.device)
    red = Image.new("RGBA", opened(MADE[7]).size, "red")
    for data, options, image in [
        (MADE[4], {"exif": False}, Image.open(io.BytesIO(MADE[4]))),
        (MADE[7], {"background": None}, opened(MADE[7]).convert("RGB")),
        (MADE[7], {"background": (255, 0, 0)}, Image.alpha_composite(red, opened(MADE[7]))),
    ]:
        got = Processor(unread(), engine)(data, **options)
        assert_same_inputs(got, unread()(image, return_tensors="pt"), engine.device)


def test_bad_files_are_named(open_engine, tmp_path):
    engine = open_engine("cpu")
    for source, error in [
        (b"junk", warmpix.NotAnImageError),
        (b"", warmpix.EmptyImageError),
        (MADE[0][:-900], warmpix.TruncatedImageError),
        (tmp_path / "none.jpg", warmpix.UnreadablePathError),
        (None, warmpix.EmptyImageError),
        (engine.add([MADE[0]])[0].key, warmpix.InvalidArgumentError),
    ]:
        with pytest.raises(error, match="source 1"):
            Processor(unread(), engine)([MADE[0], source])


def test_a_whole_processor(engine):
    reference, text = llava(), ["<image> what is this", "<image> what"]
    processor, more = Processor(reference, engine), {"padding": True, "return_tensors": "pt"}
    expected = reference(list(map(opened, MADE[3:5])), text, **more)
    assert_same_inputs(processor(MADE[3:5], text, **more), expected, engine.device)
    assert_same_inputs(processor(text=text, images=MADE[3:5], **more), expected, engine.device)
    assert_same_inputs(processor(text="what is"), reference(text="what is"), engine.device)
    assert processor.decode([3, 4]) == "what is"


def test_a_device_only_says_where_the_tensors_go(engine):
    """The real processor would compute on it. On `meta` that leaves no values."""
    for make in (clip, unread):
        (reference := make()).device = "meta"
        got = Processor(reference, engine)(MADE[:2])
        assert_same_inputs(got, expected_of(make(), MADE[:2]), engine.device)
    inputs, _ = Processor(clip(), engine, device="meta").batch(MADE[:1])
    assert inputs["pixel_values"].is_meta
    more = {"text": "<image>", "return_tensors": "pt"}
    whole, expected = Processor(llava(), engine), llava()(opened(MADE[0]), **more)
    whole.image_processor.device, nested = "meta", {"device": "meta"}
    assert_same_inputs(whole(MADE[0], **more), expected, engine.device)
    assert whole(MADE[0], images_kwargs=nested, **more)["input_ids"].is_meta
    assert whole.report()["on_host"] == 0
    assert whole.image_processor.device == nested["device"] == "meta"


def test_a_chat_template(engine, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(MADE[1])
    url = "data:image/png;base64," + base64.b64encode(MADE[7]).decode()

    def chat(*images):
        parts = [{"type": "image", key: value} for key, value in images]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "what is this"}]}]

    reference, more = llava(), {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    processor, texts = Processor(reference, engine), [("path", str(path)), ("url", url)]
    expected = reference.apply_chat_template(chat(*texts, ("image", opened(MADE[4]))), **more)
    given = chat(*texts, ("image", MADE[4]))
    assert_same_inputs(processor.apply_chat_template(given, **more), expected, engine.device)
    assert given == chat(*texts, ("image", MADE[4]))
    assert processor.report() == {"images": 3, "on_host": 0, "reasons": {}}
    assert processor.apply_chat_template(given) == reference.apply_chat_template(given)


def test_a_calls_nested_keywords_join_those_for_every_call(open_engine):
    defaults, image = {"do_normalize": False, "do_rescale": False}, opened(MADE[0])
    processor = Processor(llava(), open_engine("cpu"), **defaults)
    more = {"padding": "max_length", "max_length": 20, "return_tensors": "pt"}
    expected = llava()(image, "<image>", do_normalize=False, **more)
    own = more | {"images_kwargs": {"do_rescale": True}}
    assert_same_inputs(processor(image, "<image>", **own), expected, "cpu")
    chat = [{"role": "user", "content": [{"type": "image", "image": image}]}]
    got = processor.apply_chat_template(chat, tokenize=True, return_dict=True, processor_kwargs=own)
    assert_same_inputs(got, expected, "cpu")


def test_as_a_part_of_a_whole_processor(engine):
    reference, whole = llava(), llava()
    whole.image_processor = Processor(whole.image_processor, engine)
    arguments = {"images": [opened(MADE[0])], "text": "<image>", "return_tensors": "pt"}
    assert_same_inputs(whole(**arguments).to("cpu"), reference(**arguments), "cpu")


def test_attributes_are_the_real_ones(open_engine, tmp_path):
    reference = build("Qwen2VL")
    processor = Processor(reference, open_engine("cpu"))
    assert isinstance(processor, transformers.Qwen2VLImageProcessor)
    assert isinstance(processor, Processor)
    assert not hasattr(processor, "apply_chat_template")
    processor.merge_size += 1
    assert reference.merge_size == processor.merge_size == 3
    processor.save_pretrained(tmp_path)
    assert transformers.AutoImageProcessor.from_pretrained(tmp_path).merge_size == 3


def test_it_pickles_and_copies(open_engine, monkeypatch):
    monkeypatch.setenv("WARMPIX_DEVICE", "cpu")
    monkeypatch.setattr("warmpix.torch.default_engines.current_device", lambda: "cuda:99")
    processor = Processor(unread(), open_engine("cpu"), dtype="float16", do_normalize=False)
    expected = processor(MADE[:2])
    pickled = pickle.loads(pickle.dumps(processor))
    for other in (pickled, copy.copy(processor), copy.deepcopy(processor)):
        assert type(other) is Processor
        assert_same_inputs(other(MADE[:2]), expected, "cpu")
        other.do_resize = False
        assert processor.do_resize
    assert_same_inputs(pickle.loads(pickle.dumps(processor.preprocess))(MADE[:2]), expected, "cpu")


def test_threads_share_it(engine):
    processor = Processor(tiling(), engine)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(processor, MADE * 2))
    for got, data in zip(results, MADE * 2, strict=True):
        assert_same_inputs(got, expected_of(tiling(), [data]), engine.device)
    assert processor.report()["images"] == 2 * len(MADE)


def test_a_first_call_that_differs_gives_the_real_result(open_engine, monkeypatch):
    from warmpix.frontends.recorder import pictures

    resized = pictures.resized
    monkeypatch.setattr(pictures, "resized", lambda *given: resized(*given[:3], "bilinear"))
    processor = Processor(unread(), open_engine("cpu"))
    with pytest.warns(RuntimeWarning, match="differs"):
        got = processor(MADE[:2])
    for each in (got, processor(MADE[:2])):
        assert_same_inputs(each, expected_of(unread(), MADE[:2]), "cpu")


def test_in_a_pipeline(engine, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(save(picture(0, 200, 150)))
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "patch_size": 8}
    config = transformers.ViTConfig(image_size=16, num_hidden_layers=1, **sizes)
    model = transformers.ViTForImageClassification(config)
    reference = build("ViT", size={"height": 16, "width": 16})
    got, expected = (
        transformers.pipeline("image-classification", model, image_processor=one, device="cpu")(
            [str(path), picture(1, 160, 170), str(path)], batch_size=2
        )
        for one in (Processor(reference, engine), reference)
    )
    assert got == expected


def test_in_sentence_transformers(engine, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    text, vision = sizes | {"vocab_size": 8}, sizes | {"image_size": 32, "patch_size": 16}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision)
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    transformers.CLIPProcessor(clip(), small_tokenizer()).save_pretrained(tmp_path)
    encoder = library.SentenceTransformer(str(tmp_path), device=engine.device)

    def embeddings():
        images = [Image.open(io.BytesIO(data)) for data in MADE[:3]]
        return np.vstack([encoder.encode(images), encoder.encode(["what is", "this"])])

    expected = embeddings()
    encoder[0].processor = processor = Processor(encoder[0].processor, engine)
    assert np.array_equal(embeddings(), expected)
    assert processor.report() == {"images": 3, "on_host": 0, "reasons": {}}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("build_it", [tiling, clip])
def test_as_the_collate_function_of_a_loader(engine, build_it, workers):
    files = MADE[:6]
    loader = DataLoader(
        files, 2, collate_fn=Processor(build_it()), num_workers=workers, engine=engine
    )
    for at, got in zip(range(0, 6, 2), loader, strict=True):
        assert_same_inputs(got, expected_of(build_it(), files[at : at + 2]), engine.device)
    assert loader.report() == {"images": 6, "on_host": 0, "reasons": {}}


def test_in_a_data_set_it_is_made_ahead(open_engine):
    class Own:
        processor = Processor(unread())

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.processor(MADE[index])["pixel_values"][0]

    engine = open_engine("cpu")
    assert is_made_ahead(DataLoader(Own(), num_workers=1, engine=engine), engine)
    (got,) = DataLoader(Own(), 6, engine=engine)
    assert_same_inputs(got, expected_of(unread(), MADE[:6])["pixel_values"], "cpu")


def test_in_the_workers_of_a_loader_that_does_not_record(open_engine):
    processor = Processor(unread(), open_engine("cpu"))
    (got,) = torch.utils.data.DataLoader(MADE, len(MADE), collate_fn=processor, num_workers=1)
    assert_same_inputs(got, expected_of(unread(), MADE), "cpu")
