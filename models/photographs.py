"""Makes an .npz file of samples from a few photographs, by cropping and mirroring them at random.

    python models/photographs.py OUT.npz COUNT SIDE SEED PICTURE ...

They are normalized as for ImageNet. Needs Pillow.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def sample(path: Path, side: int, rng: np.random.Generator) -> np.ndarray:
    picture, share = Image.open(path).convert("RGB"), rng.uniform(0.75, 1)
    (width, height), (x, y) = picture.size, rng.uniform(0, 1 - share, 2)
    crop = picture.crop((x * width, y * height, (x + share) * width, (y + share) * height))
    pixels = np.asarray(crop.resize((side, side)), "float32") / 255
    pixels = pixels[:, ::-1] if rng.random() < 0.5 else pixels
    return ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1).astype("float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    for name in "count", "side", "seed":
        parser.add_argument(name, type=int)
    parser.add_argument("pictures", type=Path, nargs="+")
    args = parser.parse_args()
    rng, total = np.random.default_rng(args.seed), len(args.pictures)
    paths = [args.pictures[(i + i // total) % total] for i in range(args.count)]
    np.savez(args.out, pixel_values=np.stack([sample(path, args.side, rng) for path in paths]))


if __name__ == "__main__":
    main()
