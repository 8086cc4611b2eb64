"""A trained policy as an ONNX graph, from the env's own observation to the env's own action."""

import copy
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from sb3_rac.formats.files import Target, open_to_replace
from sb3_rac.rac import RAC
from sb3_rac.serialization.env_metadata import describe_env
from sb3_rac.spaces.codecs import cast_like
from sb3_rac.spaces.masks import MASK_KEY, OBSERVATION_KEY
from sb3_rac.spaces.observations import get_parts
from sb3_rac.tools.saved_run import SavedRun, read_normalizer, require_statistics


def export_onnx(model: RAC | str | Path, path: Target, vec_normalize: VecNormalize | str | Path | None = None) -> None:
    """Write `predict(deterministic=True)` as the output `action`, and for finite actions also `probabilities`.

    :param model: a model, or the path of a saved one, a checkpoint or a zoo run directory.
    :param vec_normalize: statistics to put in the graph. By default, those of the model's env or run.
    """
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError("Exporting needs the `onnx` extra: in the checkout, pip install '.[onnx]'") from error
    normalizer = vec_normalize
    if not isinstance(model, RAC):
        saved = SavedRun.open(model, None if isinstance(normalizer, VecNormalize) else normalizer)
        model, normalizer = saved.model, normalizer if isinstance(normalizer, VecNormalize) else saved.normalizer
    elif isinstance(normalizer, (str, Path)):
        normalizer = read_normalizer(normalizer)
    normalizer = normalizer or model.get_vec_normalize_env()
    env_metadata = describe_env(model.env) if model.env is not None else model.trained_on
    require_statistics(env_metadata, normalizer)

    module = _ExportedPolicy(model, normalizer, env_metadata["transposed"]).eval()
    examples = module.make_examples()
    with torch.no_grad(), warnings.catch_warnings(), module.actor.use_static_operators():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.export.export(
            module, examples, dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),)
        )
        logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
        converted: Any = torch.onnx.export(program, verbose=False)
    paths = model.actor.codec.tree.leaves if model.actor.codec.tree else [()]
    action_names = ["/".join(["action", *map(str, path)]) for path in paths]
    _assign_names(converted.model.graph, list(module.spaces), [*action_names, "probabilities"])
    proto = converted.model_proto
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    with open_to_replace(path, ".onnx") as file:
        file.write(proto.SerializeToString())


class _ExportedPolicy(nn.Module):
    def __init__(self, model: RAC, normalizer: VecNormalize | None, transposed_keys: list[str]) -> None:
        super().__init__()
        self.actor = copy.deepcopy(model.actor, {id(model.actor.optimizer): None}).cpu()
        self.spaces, self.normalizer = get_parts(model.observation_space), normalizer
        self.transposed_keys = [key for key in self.spaces if (key or "") in transposed_keys]

    def make_examples(self) -> tuple[Tensor, ...]:
        examples = []
        for key, space in self.spaces.items():
            shape = (*space.shape[1:], space.shape[0]) if key in self.transposed_keys else space.shape
            examples.append(torch.from_numpy(np.ones((3, *shape), np.float32 if space.dtype == np.float64 else space.dtype)))
        return tuple(examples)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        parts = {key: self._apply_env_wrappers(key, value) for key, value in zip(self.spaces, inputs, strict=True)}
        actor = self.actor
        obs, codec = parts.get(None, parts), actor.codec
        canonical = actor(obs, deterministic=True)
        actions = codec.decode_parts(canonical)
        if codec.tree is not None:
            leaves = codec.tree.split_parts(actions)
            actions = [cast_like(batch, np.zeros(0, codec.tree.leaves[path].dtype)) for path, batch in leaves.items()]
        if codec.kind == "box":
            return tuple(actions)
        parameters, legal = actor.evaluate(obs, None, canonical)
        return *actions, codec.remove_padding(actor.compute_probabilities(parameters[0], legal))

    def _apply_env_wrappers(self, key: str | None, value: Tensor) -> Tensor:
        """What VecNormalize and VecTransposeImage did in training."""
        normalizer = self.normalizer
        if key == MASK_KEY and self.actor.preprocessor.mask_layout.observed:
            return value.float()
        if normalizer is not None and normalizer.norm_obs and (key is None or key in (normalizer.norm_obs_keys or [])):
            statistics: Any = normalizer.obs_rms if key is None else normalizer.obs_rms[key]
            # Frames stacked after normalizing all use the statistics of one.
            repeats = [whole // part for whole, part in zip(value.shape[1:], statistics.mean.shape, strict=True)]
            mean = torch.tensor(np.tile(statistics.mean, repeats))
            std = torch.tensor(np.tile(np.sqrt(statistics.var + normalizer.epsilon), repeats))
            value = ((value - mean) / std).float().clamp(-normalizer.clip_obs, normalizer.clip_obs)
        return value.permute(0, 3, 1, 2) if key in self.transposed_keys else value


def _assign_names(graph: Any, keys: list[str | None], output_names: list[str]) -> None:
    """Name the inputs by their keys. Any other value, outputs included, gets underscores until its name is unique."""
    used_names = {key for key in keys if key}

    def reserve_name(name: str) -> str:
        while name in used_names:
            name += "_"
        used_names.add(name)
        return name

    names = {value: key or reserve_name(OBSERVATION_KEY) for value, key in zip(graph.inputs, keys, strict=True)}
    names |= {value: reserve_name(name) for value, name in zip(graph.outputs, output_names, strict=False)}
    for value in (*graph.initializers.values(), *(output for node in graph for output in node.outputs)):
        if value not in names:
            value.name = reserve_name(f"rac/{value.name}")
    for value, name in names.items():
        value.name = name
