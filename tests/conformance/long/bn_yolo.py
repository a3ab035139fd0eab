"""Ultralytics' own trainer on a narrow YOLO, with its augmentation, assigner and validation."""

# %% setup
import os
from pathlib import Path

import numpy as np
import torch
import torchvision  # noqa: F401  so that the simulated card takes over its NMS
from PIL import Image

Path("settings/Ultralytics").mkdir(parents=True)
Path("settings/Ultralytics/Arial.ttf").touch()  # or it would download one
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
os.environ["YOLO_CONFIG_DIR"] = str(Path("settings").resolve())
import ultralytics
from ultralytics import YOLO

torch.set_default_dtype(torch.float32)
draw = np.random.default_rng(0)
for folder in ("images", "labels"):
    Path(folder).mkdir()
for number in range(48):
    Image.fromarray(draw.integers(0, 255, (128, 128, 3), np.uint8)).save(f"images/{number}.png")
    boxes = [(draw.integers(2), *draw.uniform(0.3, 0.6, 4)) for _ in range(1 + number % 3)]
    np.savetxt(f"labels/{number}.txt", boxes, "%g")
Path("data.yaml").write_text(f"path: {Path.cwd()}\ntrain: images\nval: images\nnames: [a, b]\n")
usual = Path(ultralytics.__file__).with_name("cfg") / "models/v8/yolov8.yaml"
Path("narrow.yaml").write_text(usual.read_text().replace("0.33, 0.25, 1024", "0.33, 0.125, 256"))
options = {"epochs": 1, "batch": 16, "nbs": 16, "imgsz": 128, "workers": 0, "plots": False}
# `amp` would download a model to check with, and the warm-up starts at a rate of 0.
options |= {"amp": False, "optimizer": "SGD", "warmup_epochs": 0, "lr0": 1e-5}

# %% train
yolo, log = YOLO("narrow.yaml"), []
yolo.add_callback("on_train_batch_end", lambda trainer: log.append(trainer.loss.item()))
metrics = yolo.train(data="data.yaml", project=Path.cwd(), **options)

# %% check
observed = {"log": log}
