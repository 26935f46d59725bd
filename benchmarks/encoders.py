"""Write three transformer encoders for peers.py.

    python benchmarks/encoders.py FOLDER [minilm vit whisper]

Each gets NAME.onnx in float, NAME.int8.onnx with ONNX Runtime's dynamic quantization, NAME.qnn
with qnn's own, and an input in NAME.inputs.npz. They are all-MiniLM-L6-v2 as Xenova publishes it,
on 128 tokens; DINOv2-small on 224 x 224 pixels; and the encoder of Whisper-tiny on 30 seconds.
Needs: pip install torch==2.13.0 transformers onnx onnxruntime scikit-image
"""

import argparse
import logging
import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from networks import sample_photos
from onnxruntime.quantization import quantize_dynamic

import qnn
from qnn.arrays import Array

Feed = dict[str, Array]
TOKENS, SAMPLE_RATE = 128, 16_000
TEXT = (
    "The orchard on the north slope flowers a week later than the others, so the growers move "
    "their beehives uphill in the last days of April. Frost is the worry every year: one clear "
    "night below zero can take a third of the crop. In 2019 they bought two wind machines, which "
    "pull warmer air down among the trees, and paid for them by selling cider at the station. "
    "The youngest daughter keeps the accounts, writes to the buyers in three languages and wants "
    "to plant pears. Her grandfather says that pears are for heirs, and goes on grafting the old "
    "apples whose names nobody else in the valley can remember, each on a numbered branch, "
    "while the dog sleeps under the ladder."
)


def write_minilm(folder: Path) -> Feed:
    repository = "Xenova/all-MiniLM-L6-v2"
    for source, target in (("model", "minilm"), ("model_quantized", "minilm.int8")):
        published = hf_hub_download(repository, f"onnx/{source}.onnx")
        shutil.copyfile(published, folder / f"{target}.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return dict(tokenizer([TEXT], max_length=TOKENS, truncation=True, return_tensors="np"))


def export(module: Any, path: Path, feed: Feed) -> Feed:
    """Seven bits keep ONNX Runtime from saturating without VNNI, as in the published MiniLM."""
    ((name, x),) = feed.items()
    torch.onnx.export(
        module.eval(), (torch.from_numpy(x),), path, input_names=[name],
        dynamic_axes={name: {0: "batch"}}, opset_version=17, dynamo=False,
    )  # fmt: skip
    target = path.with_suffix(".int8.onnx")
    quantize_dynamic(path, target, ["MatMul"], per_channel=True, reduce_range=True)
    return feed


def write_vit(folder: Path) -> Feed:
    model = transformers.AutoModel.from_pretrained(
        "facebook/dinov2-small", attn_implementation="eager"
    )
    pixels, embeddings = sample_photos()[:1], model.embeddings
    with torch.no_grad():  # The positions are resized here, so that no engine has to.
        tokens = embeddings(torch.from_numpy(pixels))
        positions = embeddings.interpolate_pos_encoding(tokens, *pixels.shape[2:])
    embeddings.interpolate_pos_encoding = lambda *_, **__: positions
    return export(model, folder / "vit.onnx", {"pixel_values": pixels})


def write_whisper(folder: Path) -> Feed:
    """The sound is a gliding tone in noise, which serves for timing only."""
    repository, seconds = "openai/whisper-tiny", np.arange(30 * SAMPLE_RATE) / SAMPLE_RATE
    sound = np.sin(2000 * seconds + 300 * np.sin(5 * seconds)) * np.sin(3 * seconds) ** 2
    sound += np.random.default_rng(0).normal(0, 0.02, len(sound))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(repository)
    feed = dict(extractor(sound / 4, sampling_rate=SAMPLE_RATE, return_tensors="np"))
    model = transformers.AutoModel.from_pretrained(repository, attn_implementation="eager")
    return export(model.encoder, folder / "whisper.onnx", feed)


ENCODERS = {"minilm": write_minilm, "vit": write_vit, "whisper": write_whisper}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(ENCODERS), help="by default all")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        feed: dict[str, Any] = ENCODERS[name](args.folder)
        np.savez(args.folder / f"{name}.inputs.npz", **feed)
        qnn.quantize_model(args.folder / f"{name}.onnx").save(args.folder / f"{name}.qnn")
        print(args.folder / f"{name}.qnn")


if __name__ == "__main__":
    main()
