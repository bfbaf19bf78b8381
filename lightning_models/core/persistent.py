"""A model that travels whole in one file: saving and loading without a Trainer, import and export."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, ClassVar, Self, TypeVar

from torch import Tensor

from lightning_models.callbacks.divergence import all_finite
from lightning_models.checkpoints.format import (
    RECORD,
    Source,
    class_path,
    is_stream,
    mapped_device,
    name_of,
    object_settings,
    read_checkpoint,
    read_hparams,
    stored_class,
    write_checkpoint,
)
from lightning_models.checkpoints.provenance import ORIGINS, Provenance, predict_command
from lightning_models.checkpoints.safe_tensors import write_safetensors
from lightning_models.checkpoints.sharing import find_shared, write_shared
from lightning_models.checkpoints.weights import check_fit, sized_for
from lightning_models.core import framework
from lightning_models.core.network_module import Assets, NetworkModule
from lightning_models.core.randomness import seeded_cpu
from lightning_models.core.reporting import first_few
from lightning_models.core.settings import accepted_by, check_names, local_path
from lightning_models.errors import InputError, LightningModelsError
from lightning_models.files.remote import AnyLocation, Location, full_name, is_stored, locate

_Architecture = TypeVar("_Architecture", bound=Any)
_OTHER_FORMATS = (".bin", ".ckpt", ".onnx", ".pt", ".pth")


class PersistentModule(NetworkModule[_Architecture]):
    """The base class of the shipped models."""

    export_formats: ClassVar[tuple[str, ...]] = ("safetensors",)
    hub_task: ClassVar[str | None] = None
    """The Hugging Face Hub's name for what the model does."""
    needs_input: ClassVar[bool] = True
    """Whether `predict` has nothing to do without `--input`."""

    @classmethod
    def describe_assets(cls, assets: Assets) -> dict[str, str]:
        """For `info` and the model card."""
        lists = {name: items for name, items in assets.items() if isinstance(items, list)}
        return {name: f"{len(x):,}" + f": {first_few(x)}" * assets.get("named", True) for name, x in lists.items()}

    def _anonymise(self, checkpoint: dict[str, Any]) -> None:
        """Take out of an export what names or identifies the people in the training data."""

    def to_checkpoint(self) -> dict[str, Any]:
        """A checkpoint of the model as it stands, made without a Trainer."""
        self.require_network()
        checkpoint: dict[str, Any] = {
            "epoch": 0,
            "global_step": 0,
            "pytorch-lightning_version": version(framework.PACKAGE),
            "state_dict": self.state_dict(),
        }
        self.on_save_checkpoint(checkpoint)
        record = {name: x for name, x in checkpoint.pop(RECORD).items() if name not in ORIGINS}  # They are paths.
        return checkpoint | {RECORD: record | {"provenance": asdict(self._provenance)}}

    def save_checkpoint(self, path: AnyLocation) -> None:
        """Write the model as it stands, without a Trainer. The file serves inference and `init_from`, but no resume."""
        write_checkpoint(self.to_checkpoint(), path)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Source,
        map_location: Any = None,
        strict: bool | None = True,
        *,
        hparams_file: AnyLocation | None = None,
        **settings: Any,
    ) -> Self:
        """Load a model from its checkpoint alone: a path, a URL or an open stream.

        It goes to the CPU, or where `map_location` says: a device, or a dict or function as `torch.load` takes.
        `settings` override those in `hparams_file`, and both the stored constructor arguments. The checkpoint is
        always read with `weights_only=True`.
        """
        settings.pop("weights_only", None)
        check_names(cls, settings)
        devices: list[str] = []
        checkpoint, origin = read_checkpoint(checkpoint_path, cls.name, devices), name_of(checkpoint_path)
        settings = accepted_by(cls, read_hparams(hparams_file)) | settings
        if lacking := accepted_by(cls, object_settings(checkpoint)).keys() - settings.keys():
            raise InputError(
                f"{origin} was made with an object as {min(lacking)}, which a checkpoint does not hold. Give it again: "
                f"{cls.__name__}.load_from_checkpoint(path, {min(lacking)}=...)."
            )
        with seeded_cpu(0):
            model = cls(**accepted_by(cls, checkpoint["hyper_parameters"]) | settings)
        model._reading = origin
        model.on_load_checkpoint(checkpoint)
        strict = model.strict_loading if strict is None else strict
        if strict:
            check_fit(model, checkpoint["state_dict"], origin, stored_class(checkpoint[RECORD]))
        model.load_state_dict(checkpoint["state_dict"], strict=strict)
        model._loaded_from = "a stream" if is_stream(checkpoint_path) else full_name(origin)
        return model.to(mapped_device(map_location, next(iter(devices), "cpu")))

    @classmethod
    def from_pretrained(
        cls,
        source: AnyLocation,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        **settings: Any,
    ) -> Self:
        """Load a folder that `export` wrote, or a repository on the Hugging Face Hub that holds one. No code is run.

        The named options go to `huggingface_hub.hf_hub_download`, and `settings` to `load_from_checkpoint`.
        """
        found = find_shared(
            source, revision=revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only
        )
        model = cls.load_from_checkpoint(found, **settings)
        model._loaded_from = model._loaded_from if found is source else f"hf://{source}"
        return model

    def predict_command(self, checkpoint: object) -> str:
        own = stored_class({"class_path": class_path(type(self))})
        return predict_command(checkpoint, own, self._pinned, self.needs_input)

    def export(self, path: AnyLocation, format: str) -> None:
        """Write the model to a new `path` or URL, in one of its `export_formats`.

        For `safetensors`, a path that does not end so becomes a folder for sharing, with a model card.
        """
        self.require_network()
        target = locate(path)
        if format not in self.export_formats:
            raise InputError(f"{type(self).__name__} exports to {' and '.join(self.export_formats)}, not to {format}.")
        if is_stored(target):
            raise InputError(f"{target} exists already. Give another name, or move it away.")
        if format != "safetensors":
            if any(weight.element_size() < 4 for weight in self.parameters()) and format == "onnx":
                raise InputError("The ONNX graph is in float32. Call model.float() first.")
            with self.inference():
                self._export(target)
            return
        if target.suffix.lower() in _OTHER_FORMATS:
            raise InputError(f"{target} is named like another format. End it in .safetensors, or name a folder.")
        self._anonymise(checkpoint := self.to_checkpoint())
        if target.suffix.lower() == ".safetensors":
            write_safetensors(checkpoint, target)
        else:
            write_shared(type(self), checkpoint, target)

    def _export(self, path: Location) -> None:
        """Write the model for its other runtime."""
        raise NotImplementedError

    @classmethod
    def from_original(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """Read the original's files, running no code from them. `settings` give what the files leave open."""
        return cls.import_original(path, **settings)[0]

    @classmethod
    def import_original(cls, path: str | os.PathLike[str], **settings: Any) -> tuple[Self, dict[str, Any]]:
        """Like `from_original`; also gives a checkpoint from which `fit` continues the original's run."""
        path = local_path(path)
        try:
            model, checkpoint = cls._import_original(path, **settings)
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, LightningModelsError):
                raise
            raise InputError(  # A pickle can hold any value in any place.
                f"{path} cannot be read as the original's {cls.__name__} ({type(error).__name__}: {str(error)[:200]}). "
                "Check the file and the settings."
            ) from error
        model._origin = {"imported_from": path.resolve().name}
        model._provenance = Provenance.of(checkpoint["global_step"], {}, {}, model._origin)
        checkpoint[RECORD] |= model._origin | {"provenance": asdict(model._provenance)}
        return model, checkpoint

    @classmethod
    def _import_original(cls, path: str | os.PathLike[str], **settings: Any) -> tuple[Self, dict[str, Any]]:
        raise InputError(f"{cls.__name__} has no original to import from.")

    @classmethod
    def with_weights(
        cls, settings: Mapping[str, Any], assets: Assets, weights: Mapping[str, Tensor], origin: object
    ) -> Self:
        """A model whose network has exactly these `weights`, which came from the file `origin`."""
        check_names(cls, settings)
        with seeded_cpu(0), sized_for(weights, origin):
            model = cls(**settings)
            if model.assets != assets:
                model._build_network(assets, fresh=False)
        weights = {name: x for name, x in model.state_dict().items() if name not in model._network_names} | {**weights}
        check_fit(model, weights, origin)
        if not all_finite(weights):
            raise InputError(f"{origin} has weights that are NaN or infinite. Use an earlier checkpoint.")
        model.load_state_dict(weights)
        return model
