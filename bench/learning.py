"""The experiments behind docs/results-learning.md. Each prints its commands, then its table.

Runs go side by side, one to a core. They resume, so the script can be stopped and started again.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import yaml
from PIL import Image

from pano_kernels.geometry import Panoramic, Skew
from pano_models.data import open_dataset
from pano_models.evaluation import Protocol, evaluate
from pano_models.io import images
from pano_models.weights.loader import load_model

SEEDS = (0, 1, 2)
CAMVID_SIZE = (180, 240)
COMMON = "--precision bfloat16 --device cpu"
SMALL_CAMVID = "--size {0}x{1} --set augment.resize={0}x{1} --set val_size={0}x{1}".format(
    *CAMVID_SIZE
)
SOURCE_STEPS, ADAPTING_STEPS = 1200, 300
STREET = "--model erfnet --lr 3e-3 --size 64x96"


def pano(command):
    print(f"pano {command}\n", end="", flush=True)  # in one piece, among other threads' lines
    arguments = [sys.executable, "-m", "pano_models", *shlex.split(command)]
    result = subprocess.run(
        arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)


def run_all(commands):
    """{folder: command}. Returns each one's last validation mIoU, or None."""

    def run(out):
        if not Path(out, "model.safetensors").exists():
            pano(f"{commands[out]} {COMMON} --out {out}")
        scores = json.loads(Path(out, "scores.json").read_text())
        return scores[-1]["miou"] if scores else None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(commands, pool.map(run, commands)))


def spread(values):
    return f"{statistics.mean(values):.1f}" + (
        f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    )


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def split_camvid(camvid):
    """Into daylight and dusk, with a skewed and a panoramic copy of the validation frames."""
    if Path("camvid/done").exists():
        return
    train, val = open_dataset(camvid), open_dataset(camvid, "val")
    generator = torch.Generator().manual_seed(0)
    copies = [
        (train, None, None),
        (val, "val", None),
        (val, "skewed", Skew()),
        (val, "panoramic", Panoramic()),
    ]
    for data, name, warp in copies:
        for index, sample in enumerate(data.samples):
            folder = Path(
                "camvid", name or ("dusk" if sample.image.name.startswith("0001TP") else "day")
            )
            image, labels = data.read(index)
            x, y = images.as_batch(image), torch.tensor(labels)[None]
            x, y = warp(x, y, generator=generator) if warp else (x, y)
            for kind, content in (
                ("images", images.as_image(x)),
                ("labels", Image.fromarray(y[0].numpy())),
            ):
                images.write(content, folder / kind / f"{sample.image.stem}.png")
            (folder / "classes.yaml").write_text(yaml.safe_dump(list(data.classes)))
    Path("camvid/done").touch()


def daylight_run(augmentation, seed):
    command = (
        "train --recipe fanet-camvid --set model_options.depth=18 --data camvid/day --steps 300 "
        f"{SMALL_CAMVID} --seed {seed}"
    )
    return f"day-{augmentation}-{seed}", command + (
        "" if augmentation == "none" else f" --set augment.{augmentation}=0.5"
    )


def augmentation(camvid):
    split_camvid(camvid)
    names = "none", "gamma", "skew", "panoramic"
    run_all(dict(daylight_run(name, seed) for seed in SEEDS for name in names))
    tests = {
        name: open_dataset(f"camvid/{name}") for name in ("val", "dusk", "skewed", "panoramic")
    }
    rows = []
    for name in names:
        models = [load_model(f"day-{name}-{seed}/model.safetensors") for seed in SEEDS]
        scores = (
            [evaluate(each, data, Protocol(CAMVID_SIZE)).whole["miou"] for each in models]
            for data in tests.values()
        )
        rows.append([name, *map(spread, scores)])
    print_table(["Augmentation", *tests], rows)


def adapting(source, data):
    """The methods and their controls, all with equal steps."""
    command = f"adapt --weights {source}/model.safetensors {data}"
    return {
        "source only": f"{command} --modules source",
        # The panoramas pass through BatchNorm, but no loss of theirs counts.
        "BatchNorm only": f"{command} --modules adam --set factors.adam=0",
        "P2PDA": command,
        "MPA": f"{command} --recipe mpa",
    }


def folder_for(*words):
    return "-".join(map(str, words)).replace(" ", "-")


def dusk(camvid):
    split_camvid(camvid)
    run_all(dict([daylight_run("none", 0)]))
    data = f"--data camvid/day --target camvid/dusk --val camvid/dusk --steps 150 {SMALL_CAMVID}"
    commands = adapting(
        "day-none-0", data + " --set target_augment.resize={}x{}".format(*CAMVID_SIZE)
    )
    scores = run_all({folder_for("dusk", name): command for name, command in commands.items()})
    print_table(
        ["Method", "mIoU at dusk"],
        [[name, spread([score])] for name, score in zip(commands, scores.values())],
    )


def street_runs(seeds):
    if not Path("street").exists():
        pano("street --out street")
    supervised = f"train {STREET} --val street/panorama"
    source = f"{supervised} --data street/pinhole --steps {SOURCE_STEPS}"
    target = f"{supervised} --data street/panorama --steps {SOURCE_STEPS + ADAPTING_STEPS}"
    run_all({f"source-{seed}": f"{source} --seed {seed}" for seed in seeds})
    data = (
        "--data street/pinhole --target street/panorama --val street/panorama --target-size 64x96 "
        f"--steps {ADAPTING_STEPS}"
    )
    return {
        seed: adapting(f"source-{seed}", f"{data} --seed {seed}")
        | {"target-supervised": f"{target} --seed {seed}"}
        for seed in seeds
    }


def street(_):
    runs = street_runs(SEEDS)
    found = run_all(
        {folder_for(name, seed): command for seed in SEEDS for name, command in runs[seed].items()}
    )
    scores = {name: [found[folder_for(name, seed)] for seed in SEEDS] for name in runs[0]}
    low, high = (statistics.mean(scores[name]) for name in ("source only", "target-supervised"))
    print_table(
        ["Method", "mIoU", "By seed", "Share of the gap"],
        [
            [
                name,
                spread(each),
                ", ".join(f"{one:.1f}" for one in each),
                f"{(statistics.mean(each) - low) / (high - low):.0%}",
            ]
            for name, each in scores.items()
        ],
    )


def modules(_):
    """On one seed: each of P2PDA's modules in turn, and MPA's last."""
    runs, names = street_runs([0])[0], ("sdam", "adam", "rcdam", "fcdam", "self-training")
    commands = {name: runs[name] for name in ("source only", "BatchNorm only")}
    for count in range(1, len(names)):
        commands[f"with {names[count - 1]}"] = (
            f"{runs['P2PDA']} --modules {','.join(names[:count])}"
        )
    commands["P2PDA"] = runs["P2PDA"]
    commands["MPA without prototypes"] = f"{runs['MPA']} --modules sdam,pseudo-labels"
    commands["MPA"] = runs["MPA"]
    scores = run_all({folder_for(name, 0): command for name, command in commands.items()})
    print_table(
        ["Modules", "mIoU"],
        [[name, spread([score])] for name, score in zip(commands, scores.values())],
    )


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (augmentation, street, modules, dusk)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=experiments)
    parser.add_argument(
        "--camvid", type=lambda text: Path(text).resolve(), help="for augmentation and dusk"
    )
    parser.add_argument("--work", type=Path, default=Path("reports/learning"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.chdir(options.work)
    for name in options.experiments:
        experiments[name](options.camvid)
