"""Making a model from a checkpoint, a shared folder or an original's files."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from lightning_models.checkpoints.format import (
    RECORD,
    SHARED_WEIGHTS,
    Source,
    is_stream,
    mapped_device,
    name_of,
    object_settings,
    read_checkpoint,
    read_hparams,
    stored_class,
)
from lightning_models.checkpoints.pretrained import locate_checkpoint, pretrained_names, recorded_name
from lightning_models.checkpoints.provenance import Lineage, Provenance
from lightning_models.checkpoints.weights import all_finite, check_fit, sized_for
from lightning_models.core.catalog import recipe_names
from lightning_models.core.randomness import seeded_cpu
from lightning_models.core.settings import accepted_by, check_names, local_path, plain
from lightning_models.errors import InputError, LightningModelsError
from lightning_models.files.hub import ModelFiles, is_repository_name
from lightning_models.files.remote import AnyLocation, AnyPath, is_url

if TYPE_CHECKING:
    from lightning_models.core.shipped import ShippedModule

Model = TypeVar("Model", bound="ShippedModule[Any]")


def load(
    kind: type[Model],
    source: Source,
    map_location: Any,
    strict: bool | None,
    hparams_file: AnyLocation | None,
    settings: dict[str, Any],
) -> Model:
    settings.pop("weights_only", None)
    check_names(kind, settings)
    checkpoint = read_checkpoint(source, kind.name, devices := list[str]())
    settings = accepted_by(kind, read_hparams(hparams_file)) | settings
    model = from_checkpoint(kind, checkpoint, name_of(source), settings, strict)
    model.lineage.loaded_from = "a stream" if is_stream(source) else recorded_name(name_of(source))
    return model.to(mapped_device(map_location, next(iter(devices), "cpu")))


def from_checkpoint(
    kind: type[Model], checkpoint: dict[str, Any], origin: str, settings: dict[str, Any], strict: bool | None = True
) -> Model:
    if lacking := accepted_by(kind, object_settings(checkpoint)).keys() - settings.keys():
        raise InputError(
            f"{origin} was made with an object as {min(lacking)}, which a checkpoint does not hold. Give it again: "
            f"{kind.__name__}.load_from_checkpoint(path, {min(lacking)}=...)."
        )
    with seeded_cpu(0):
        model = kind(**accepted_by(kind, checkpoint["hyper_parameters"]) | settings)
    model.lineage.loaded_from = origin
    model.on_load_checkpoint(checkpoint)
    if strict := model.strict_loading if strict is None else strict:
        check_fit(model, checkpoint["state_dict"], origin, stored_class(checkpoint[RECORD]))
    model.load_state_dict(checkpoint["state_dict"], strict=bool(strict))
    return model


def load_shared(kind: type[Model], source: AnyLocation, hub_options: dict[str, Any], settings: dict[str, Any]) -> Model:
    """A folder, a URL or a shipped model, or else that repository, downloaded into the Hub's cache."""
    if not isinstance(source, str) or is_url(source) or locate_checkpoint(source).exists():
        return kind.load_from_checkpoint(source, **settings)
    if source in recipe_names():  # Anybody could make a repository of that name.
        raise InputError(f"{source} comes with no weights. Train it, or take one of: {', '.join(pretrained_names())}.")
    if not is_repository_name(source):
        raise InputError(f"There is no folder {source}. Check the path, or give a repository as USER/NAME.")
    model = kind.load_from_checkpoint(str(ModelFiles(source, **hub_options).get(SHARED_WEIGHTS)), **settings)
    model.lineage.loaded_from = f"hf://{source}"
    return model


def import_original(kind: type[Model], path: AnyPath, **settings: Any) -> tuple[Model, dict[str, Any]]:
    """The model, and a checkpoint from which `fit` continues the original's run."""
    path = local_path(path)
    try:
        model, checkpoint = kind.read_original(path, settings)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, LightningModelsError):
            raise
        raise InputError(  # A pickle can hold any value in any place.
            f"{path} cannot be read as the original's {kind.__name__} ({type(error).__name__}: {str(error)[:200]}). "
            "Check the file and the settings."
        ) from error
    origin = {"imported_from": path.resolve().name}
    model.lineage = Lineage(origin, Provenance.of(checkpoint["global_step"], {}, {}, origin))
    checkpoint[RECORD] |= origin | {"provenance": plain(model.lineage.provenance)}
    return model, checkpoint


def with_weights(
    kind: type[Model],
    settings: Mapping[str, Any],
    assets: dict[str, Any],
    weights: Mapping[str, Tensor],
    origin: object,
) -> Model:
    """A model whose network has exactly these `weights`, from the file `origin`, until `configure_model` changes it."""
    check_names(kind, settings)
    with seeded_cpu(0), sized_for(weights, origin):
        model = kind(**settings)
        if model.assets != assets:
            model.make_network(assets, draws_weights=False)
    if not all_finite(weights.values()):
        raise InputError(f"{origin} has weights that are NaN or infinite. Use an earlier checkpoint.")
    others = {name: x for name, x in model.state_dict().items() if name.partition(".")[0] not in model.networks}
    check_fit(model, state := {**others, **weights}, origin)
    model.load_state_dict(state)
    model.configure_model()
    return model
