"""Answers a question about a photo with SmolVLM. Needs the extra `transformers`.

python examples/ask_photo.py photo.jpg "What is in this photo?"
"""

import argparse

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from warmpix.torch import Processor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def answer(photo, question, model_name=MODEL, tokens=100, has_tiles=True):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=torch.float32).to(device)
    processor = AutoProcessor.from_pretrained(model_name)
    processor = Processor(processor)  # the only line that is not transformers' own
    processor.image_processor.do_image_splitting = has_tiles

    content = [{"type": "image", "path": photo}, {"type": "text", "text": question}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(device)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo")
    parser.add_argument("question")
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--no-tiles", action="store_true", help="coarser, and quicker on a CPU")
    args = parser.parse_args()
    print(answer(args.photo, args.question, args.model, has_tiles=not args.no_tiles).strip())
