"""A classifier in a safetensors file, with the names and layouts of timm's ResNets."""

import dataclasses
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
from flax.traverse_util import flatten_dict

import jaxops

from .classifier import Classifier, Variables
from .errors import RunError, first_line, one_line
from .models import MODELS, TIMM_NAMES, Architecture
from .timm_config import IMAGENET, Moments, check_architecture, read_config

MODEL = "model.safetensors"
FORMAT = 1

# timm's names for the convolutions of a block, and for their normalisations.
_BLOCK_LAYERS = {
    "reduce": ("conv1", "bn1"),
    "spatial": ("conv2", "bn2"),
    "expand": ("conv3", "bn3"),
    "shortcut": ("downsample.0", "downsample.1"),
}
_COUNTER = "num_batches_tracked"  # Each of torch's normalisations has one, which nothing reads.


class WeightsFile(NamedTuple):
    """What the header of a file of weights says."""

    path: Path
    model: str
    shapes: dict[str, tuple[int, ...]]
    classifier: Classifier | None  # Only in a file that this trainer wrote.
    pixel_moments: Moments  # Of the RGB bytes that published weights were trained on.

    def adapt(self, new: Classifier) -> Classifier:
        """The classifier `new`, with the stem of these weights and the pixels that they expect."""
        _, channels, size, _ = self.shapes["conv1.weight"]
        if new.image_shape[2] not in (1, channels):
            raise RunError(
                f"{self.path} takes images of {channels} channels, but --data has "
                f"{new.image_shape[2]}. Choose other weights."
            )
        old = self.classifier
        if old and old.image_dtype == new.image_dtype == "uint8":
            mean, deviation = old.mean, old.deviation
        elif not old and (channels, new.image_dtype) == (3, "uint8"):
            mean, deviation = self.pixel_moments
        else:  # Floats may be on any scale, so only their own statistics can be trusted.
            mean, deviation = (
                tuple(np.resize(x, channels).tolist()) for x in (new.mean, new.deviation)
            )
        return dataclasses.replace(new, large_stem=size == 7, mean=mean, deviation=deviation)

    def has_head_for(self, new: Classifier) -> bool:
        """Whether the classes are the same: by their names, or else by their number."""
        if self.classifier:
            return self.classifier.class_names == new.class_names
        return self.shapes.get("fc.bias") == (len(new.class_names),)

    def load(self, classifier: Classifier, like: Variables) -> Variables:
        """The file's weights. `like` gives the shapes, and the head if the classes differ."""
        skip = [f"*.{_COUNTER}"]
        if not self.has_head_for(classifier):
            skip += ["params/head/*", "fc.*"]
        try:
            return jaxops.load(self.path, like=like, names=_timm_names(self.model), skip=skip)
        except ValueError as error:
            raise RunError(
                f"{self.path} does not hold a {self.model}: {one_line(error)}"
            ) from error


def open_weights(path: Path) -> WeightsFile:
    """Read the header of a file, or of a folder's `model.safetensors`. This starts no device."""
    path = path / MODEL if path.is_dir() else path
    try:
        with safetensors.safe_open(path, "np") as file:
            names, metadata = file.keys(), file.metadata() or {}
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise RunError(_why_unreadable(path, error)) from error
    model, classifier = _model_of(path, shapes), _classifier_of(path, metadata)
    if classifier:
        return WeightsFile(path, model, shapes, classifier, IMAGENET)
    check_architecture(path, metadata.get("architecture"), model)
    return WeightsFile(path, model, shapes, None, read_config(path.parent, model))


def save_weights(path: Path, classifier: Classifier, variables: Variables) -> None:
    variables = jaxops.to_numpy(
        {part: variables[part] for part in ("params", "means", "variances")}
    )
    names = _timm_names(classifier.model)
    paths = ("/".join(map(str, key)) for key in flatten_dict(variables))
    means = [str(names[path]) for path in paths if path.startswith("means/")]
    counters = {name.replace("running_mean", _COUNTER): np.zeros((), np.int64) for name in means}
    names |= {name: name for name in counters}
    record = {"format": FORMAT, "classifier": classifier.to_json()}
    metadata = {"format": "pt", "jaxops": json.dumps(record, ensure_ascii=False)}
    if classifier.model in TIMM_NAMES and classifier.large_stem:
        metadata["architecture"] = TIMM_NAMES[classifier.model]
    jaxops.save(path, variables | counters, names=names, metadata=metadata)


def _timm_names(model: str) -> dict[str, str | jaxops.Stored]:
    """How timm stores a network's variables. A rule for a layer that it lacks goes unused."""
    names: dict[str, str | jaxops.Stored] = {}

    def linear(path: str, name: str, layout: str) -> None:
        names[f"params/{path}/kernel"] = jaxops.Stored(f"{name}.weight", layout)
        names[f"params/{path}/bias"] = f"{name}.bias"

    def convolution(path: str, name: str, norm: str) -> None:
        names[f"params/{path}/kernel"] = jaxops.Stored(f"{name}.weight", "o i h w -> h w i o")
        names[f"params/{path}/scale"] = f"{norm}.weight"
        names[f"params/{path}/bias"] = f"{norm}.bias"
        names[f"means/{path}/mean"] = f"{norm}.running_mean"
        names[f"variances/{path}/variance"] = f"{norm}.running_var"

    convolution("stem", "conv1", "bn1")
    stages = enumerate(MODELS[model].depths, 1)  # timm numbers the blocks within each stage.
    blocks = [f"layer{stage}.{number}" for stage, depth in stages for number in range(depth)]
    for index, block in enumerate(blocks):
        for layer, (name, norm) in _BLOCK_LAYERS.items():
            convolution(f"blocks/{index}/{layer}", f"{block}.{name}", f"{block}.{norm}")
        linear(f"blocks/{index}/gate/squeeze", f"{block}.se.fc1", "o i 1 1 -> i o")
        linear(f"blocks/{index}/gate/excite", f"{block}.se.fc2", "o i 1 1 -> i o")
    linear("head", "fc", "o i -> i o")
    return names


def _model_of(path: Path, shapes: dict[str, tuple[int, ...]]) -> str:
    blocks = [name for name in shapes if re.fullmatch(r"layer\d\.\d+\.conv3\.weight", name)]
    stages = [name.partition(".")[0] for name in sorted(blocks)]
    try:
        width, group_width, _, _ = shapes["layer1.0.conv2.weight"]
        stem, _, _, _ = shapes["conv1.weight"]
        design = Architecture(
            depths=tuple(map(stages.count, dict.fromkeys(stages))),
            stem=stem,
            width=width,
            features=shapes["layer1.0.conv3.weight"][0],
            groups=width // group_width,
            squeeze="layer1.0.se.fc1.weight" in shapes,
        )
        return {known: name for name, known in MODELS.items()}[design]
    except (LookupError, ValueError, ZeroDivisionError):
        raise RunError(
            f"{path} holds none of {', '.join(MODELS)} under timm's or torchvision's names. "
            f"Its tensors start with {', '.join(sorted(shapes)[:3]) or 'nothing'}."
        ) from None


def _classifier_of(path: Path, metadata: dict[str, str]) -> Classifier | None:
    if "jaxops" not in metadata:
        return None
    try:
        record = json.loads(metadata["jaxops"])
        if record["format"] != FORMAT:
            raise RunError(f"{path} has format {record['format']}. Upgrade jaxops to read it.")
        return Classifier.from_json(record["classifier"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"{path} has damaged metadata ({first_line(error)}).") from error


def _why_unreadable(path: Path, error: Exception) -> str:
    """`jaxops.load` can tell a pickle, a Git LFS pointer and a truncated file apart."""
    try:
        jaxops.load(path)
    except (ValueError, OSError) as clearer:
        return one_line(clearer)
    return f"{path} is not one safetensors file ({first_line(error)})."
