import argparse
from pathlib import Path

from models import zoo
from models.zoo.catalogue import MODELS
from models.zoo.files import RECIPES, export, quantize

parser = argparse.ArgumentParser(description=zoo.__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("name", choices=MODELS)
parser.add_argument("recipes", nargs="*", help=", ".join(RECIPES))
parser.add_argument("--layers", type=int, default=6, help="at most, in a transformer or a stage")
parser.add_argument("--dynamo", action="store_true", help="use the exporter built on torch.export")
parser.add_argument("--opset", type=int, default=18)
args = parser.parse_args()
if unknown := sorted(set(args.recipes) - set(RECIPES)):
    parser.error(f"no recipe {unknown[0]!r}. Choose from {', '.join(RECIPES)}.")

args.out.mkdir(parents=True, exist_ok=True)
floats = args.out / f"{args.name}.fp32.onnx"
export(args.name, args.layers, floats, args.opset, args.dynamo)
print(floats)
for recipe in args.recipes:
    quantize(args.name, recipe, floats, path := args.out / f"{args.name}.{recipe}.onnx")
    print(path)
