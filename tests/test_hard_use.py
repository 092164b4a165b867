"""Full disks, interruptions, absurd sizes, forks and long runs. Each has its own process."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pano_models import demo

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")

CAP_MEMORY = """
    import re, resource
    def in_use(field):
        return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
    def cap(more):
        resource.setrlimit(resource.RLIMIT_DATA, (in_use("VmData") + more, -1))
"""
RUN_COMMAND = """
    import sys
    from pano_models import cli
    def pano(*words):
        sys.argv = ["pano", *words]
        try:
            cli.main()
        except SystemExit as exit:
            return exit.code
"""


def noise(path, height, width):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    ).save(path)
    return path


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_full_disk_leaves_each_kind_of_file_whole(run_python, tmp_path):
    result = run_python(
        """
        import numpy, resource, signal
        from pathlib import Path
        from pano_kernels import export, geometry as g
        from pano_models.io import images, videos
        from pano_models import create_model, save_model
        from pano_models.training.run_folder import Position, RunFolder

        model, conv, x = create_model("nano"), torch.nn.Conv2d(3, 9, 3), torch.randn(1, 3, 32, 32)
        image = images.as_image(torch.randint(256, x.shape, dtype=torch.uint8))
        camera = g.Camera.from_fov(32, 32, 90)
        stitcher = g.Stitcher(camera, camera, mean=[0] * 3, std=[1] * 3)

        def film(path):
            with videos.open_writer(path, 10) as add:
                add(numpy.array(image))

        writers = {
            "m.safetensors": lambda path: save_model(model, path),
            "checkpoint.safetensors": lambda path: RunFolder(Path()).save(model, {}, Position()),
            "scores.json": lambda path: RunFolder(Path()).write_json(path.name, [0] * 99),
            "rig.json": g.Rig([camera]).save,
            "a.png": lambda path: images.write(image, path),
            "a.jpg": lambda path: images.write(image, path),
            "a.mp4": film,
            "m.onnx": lambda path: export.to_onnx(conv, (x,), path),
            "m.caffemodel": lambda path: export.to_caffe(conv, (x,), path),
            "m.stitch": lambda path: export.write_stitch_file(stitcher, [0], path),
        }
        for name, write in writers.items():
            write(Path(name))
            Path(name).write_text("old")
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        for name, write in writers.items():
            try:
                write(Path(name))
            except OSError:
                print(name)
        """
    )
    refused = result.stdout.split()
    assert len(refused) == 10, result.stdout + result.stderr
    assert {(tmp_path / name).read_text() for name in refused} == {"old"}
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL], ids=lambda blow: blow.name)
def test_an_interrupted_command_leaves_only_whole_results(blow, tmp_path):
    first = noise(tmp_path / "in" / "0.jpg", 200, 600)
    for index in range(1, 2000):
        first.with_stem(str(index)).hardlink_to(first)
    command = [sys.executable, "-m", "pano_models", "segment", "in", "--weights", demo.WEIGHTS]
    # A shell that starts the tests in the background makes them ignore SIGINT.
    with subprocess.Popen(
        [*command, "--out", "out"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while len(list(tmp_path.glob("out/labels/*.png"))) < 3 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(blow)
        said = process.communicate(timeout=60)[1]
    for path in tmp_path.glob("out/*/*.png"):
        assert np.asarray(Image.open(path)).shape[:2] == (200, 600)
    if blow == signal.SIGINT:
        assert (process.returncode, "Traceback" in said) == (130, False)
        assert not list(tmp_path.glob("out/*/.*"))


def test_limits_refuse_within_a_gigabyte(run_python, tmp_path):
    camera = {"width": 8, "height": 8, "model": "pinhole", "K": np.eye(3).tolist()}
    camera |= {"camera_to_rig": np.eye(4).tolist(), "distortion": [0] * 4}
    files = {
        "vast.ppm": "P6 40000 40000 255\n",
        "many.json": json.dumps({"cameras": [{**camera, "name": str(i)} for i in range(5000)]}),
        "wide.json": json.dumps({"cameras": [{**camera, "name": "a", "width": 10**9}]}),
        "one.json": json.dumps({"cameras": [{**camera, "name": "a"}]}),
        "long.json": " " * (17 << 20),
        "bomb.yaml": "a0: &a0 [x]\n"
        + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)),
        "crops.yaml": "augment: {size: [99999, 99999]}",
        "header.safetensors": "\x7f" * 8 + '{"',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    image, weights = noise(tmp_path / "data/images/a.png", 8, 8), str(demo.WEIGHTS)
    (tmp_path / "data/labels").mkdir()
    Image.new("L", (8, 8)).save(tmp_path / "data/labels/a.png")
    (tmp_path / "data/classes.yaml").write_text("[road]")
    stitch, train = (
        f"stitch {image} --out o.png --rig",
        "train --model nano --data data --steps 1 --out run",
    )
    cases = {
        f"segment vast.ppm --weights {weights} --out o": "limit",
        f"segment {image} --weights header.safetensors --out o": "damaged",
        f"{stitch} many.json": "1 to 32 cameras",
        f"{stitch} wide.json": "pixels",
        f"{stitch} long.json": "16 MB",
        f"{stitch} one.json --size 99999x99999": "limit",
        f"{train} --recipe bomb.yaml": "aliases",
        f"{train} --recipe crops.yaml": "limit",
        f"{train} --size 99999x99999": "limit",
        f"evaluate --weights {weights} --data data --size 8192x8192": "--max-pixels",
        f"evaluate --weights {weights} --data data --size 2048x2048 --scales 4": "--max-pixels",
        f"export --weights {weights} --out m.onnx --size 8192x8192": "limit",
        "bench --size 99999x99999": "limit",
        "bench --size 8192x16384": "out of memory",
    }
    loop = f"""
    import pano_models.training, pano_kernels.export
    cap(2**30)
    for line in {list(cases)}:
        print(pano(*line.split()), "=====", file=sys.stderr)
    """
    result = run_python(CAP_MEMORY + RUN_COMMAND + loop)
    said = result.stderr.split("=====")
    assert len(said) == len(cases) + 1, result.stderr
    for (line, message), each in zip(cases.items(), said):
        assert message in each, (line, each)


@pytest.mark.release
def test_an_8192_by_4096_image_needs_under_two_gigabytes(run_python, tmp_path):
    Image.new("RGB", (8192, 4096), "grey").save("large.jpg")
    code = f"""
    import pano_models.optimization
    cap(2 * 2**30)
    print(pano("segment", "large.jpg", "--weights", "{demo.WEIGHTS}", "--out", ".", "--device=cpu"))
    """
    result = run_python(CAP_MEMORY + RUN_COMMAND + code)
    assert result.stdout.strip() == "0", result.stdout + result.stderr
    assert Image.open(Path("labels/large.png")).size == (8192, 4096)


PIPELINE = """
    import pano_models
    from pano_kernels.geometry import Cylinder, Stitcher
    from pano_models.street.folders import three_cameras

    rig = three_cameras(SIDE, SIDE)
    stitcher = Stitcher(rig, Cylinder(2 * SIDE, SIDE), mean=[0] * 3, std=[1] * 3)
    model = pano_models.optimize(pano_models.create_model("nano", width=4))
    layer = pk.nn.DeformableMLP(3, 3)

    def label(seed):
        generator = torch.Generator().manual_seed(seed)
        x = stitcher(list(torch.randint(256, (3, 1, 3, SIDE, SIDE), generator=generator).byte()))
        (gradient,) = torch.autograd.grad(pk.channel_attention(layer(x)).sum(), layer.linear.weight)
        return model.main_logits(x).clone(), gradient
"""


def test_threads_and_forked_loaders_neither_hang_nor_differ(run_python):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    expected = [label(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(list(threads.map(label, range(8))), expected)
    loader = torch.utils.data.DataLoader(
        range(8), None, collate_fn=label, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(list(loader), expected, rtol=1e-4, atol=1e-4)
    print("same")
    """
    result = run_python(PIPELINE.replace("SIDE", "192") + code, OMP_NUM_THREADS="2")
    assert result.stdout.strip() == "same", result.stderr


@pytest.mark.release
def test_ten_thousand_frames_leak_nothing(run_python):
    code = """
    for seed in range(10_000):
        label(seed)
        if seed in (999, 9_999):
            print(in_use("VmRSS"))
    """
    result = run_python(CAP_MEMORY + PIPELINE.replace("SIDE", "8") + code, OMP_NUM_THREADS="1")
    early, late = map(int, result.stdout.split())
    assert late - early < 2**20  # 117 bytes a frame
