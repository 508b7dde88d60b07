"""turn a float model into an int8 one: an ONNX file, a name on the hub, or a folder"""

import argparse
import json
from pathlib import Path
from typing import Any

from ..support.errors import Int8CudaError
from ..support.files import check_writable
from .common import check_output, message_stream


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a float ONNX file, or a model's name on the Hugging Face Hub, or its folder")
    add("-o", "--output", required=True, metavar="INT8.onnx|FOLDER")
    add("--samples", metavar="IN.npz", help="typical inputs, stacked along the batch axis")
    add("--text", metavar="LINES.txt", help="or typical text, a sample on each line")
    add("--pairs", metavar="PAIRS.tsv", help="or, for a reranker, lines of query<TAB>document")
    add("--images", metavar="DIR", help="or typical pictures, for a model by its name or folder")
    add("--tokenizer", metavar="tokenizer.json", help="for --text and --pairs, with an ONNX file")
    add(
        "--scales",
        choices=("token", "static"),
        help="default: token for transformers, and static for convolutional networks",
    )
    add(
        "--min-cosine",
        type=float,
        metavar="COSINE",
        help="the centred cosine to the float model that the file must reach (default: 0.98)",
    )
    add("--exclude", metavar="REGEX", help="leave the layers whose names match in float")
    add("--json", action="store_true")


def _refuse(args: argparse.Namespace, names: str, why: str) -> None:
    for name in names.split():
        if getattr(args, name) is not None:
            raise Int8CudaError(f"--{name} cannot apply, as {args.model} {why}")


def _write_file(model: Any, args: argparse.Namespace) -> None:
    from ..quantizer.storage import data_file_of, is_too_large, save

    if is_too_large(model):
        check_output(str(data_file_of(args.output)), args)
    save(model, args.output)


def _of_file(args: argparse.Namespace) -> Any:
    from ..quantizer import quantize_model

    _refuse(args, "images", "does not say how to preprocess. Give the model's name or folder.")
    check_output(args.output, args)
    given = args.model, args.samples, args.text, args.tokenizer, args.scales, args.min_cosine
    model, report = quantize_model(*given, pairs=args.pairs, exclude=args.exclude)
    _write_file(model, args)
    return report


def _of_text_model(repository: Any, args: argparse.Namespace, to_file: bool) -> Any:
    from ..hub.folders import write_folder
    from ..quantizer.samples.lines import read_texts
    from ..text.prepare import prepared

    _refuse(args, "images samples", "is a text model. Give --text or --pairs.")
    _refuse(args, "tokenizer", "has its own. Leave it out.")
    samples: list[Any] | None = None
    if args.text is not None:
        _refuse(args, "pairs", "is given --text too. Give only one of them.")
        samples = [text for (text,) in read_texts(args.text)]
    elif args.pairs is not None:
        samples = list(read_texts(args.pairs, pairs=True))
    options = {name: getattr(args, name) for name in ("scales", "min_cosine", "exclude")}
    parts = prepared(repository, samples, logs_accuracy=False, **options)
    if to_file:
        _write_file(parts.model, args)
    else:
        write_folder(args.output, parts.files())
    return {name: x for name, x in parts.settings.accuracy.items() if name != "summary"}


def _of_media_model(repository: Any, args: argparse.Namespace, to_file: bool) -> Any:
    from ..hub.folders import MODEL_FILE, serialized, write_folder
    from ..hub.media import Preprocessor, export_media, settings_files
    from ..quantizer import quantize_model

    _refuse(args, "text pairs tokenizer", "is not a text model. Give --images or --samples.")
    preprocessor, samples = Preprocessor(repository), args.samples
    if args.images is not None:
        _refuse(args, "samples", "is given --images too. Give only one of them.")
        samples = preprocessor.images(args.images)
    floats = export_media(repository, preprocessor)
    options = {name: getattr(args, name) for name in ("scales", "min_cosine", "exclude")}
    model, report = quantize_model(floats, samples, **options)
    if to_file:
        _write_file(model, args)
    else:
        write_folder(args.output, {MODEL_FILE: serialized(model), **settings_files(repository)})
    return report


def _of_repository(args: argparse.Namespace) -> Any:
    from ..hub.folders import check_folder
    from ..hub.media import is_media_model
    from ..hub.repository import Repository
    from ..quantizer.accuracy import bar_for

    bar_for(args.min_cosine)
    if to_file := args.output.lower().endswith(".onnx"):
        floats = (Path(args.model, part, "model.onnx") for part in ("onnx", "."))
        check_writable(args.output, [*floats, args.samples, args.text, args.pairs])
    else:
        check_folder(args.output)
    repository = Repository(args.model)
    job = _of_media_model if is_media_model(repository) else _of_text_model
    return job(repository, args, to_file)


def main(args: argparse.Namespace) -> None:
    from ..quantizer import describe

    path = Path(args.model)
    is_file = not path.is_dir() and (path.exists() or path.suffix.lower() in (".onnx", ".so"))
    report = _of_file(args) if is_file else _of_repository(args)
    text = json.dumps(report, indent=2) if args.json else f"{describe(report)}\nwrote {args.output}"
    print(text, file=message_stream(args.output))
