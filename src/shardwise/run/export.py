"""Export a checkpoint as the folder that its model came in, with what the run changed."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from shardwise.config.paths import BASE_MODEL
from shardwise.errors import InputError, listed
from shardwise.journal.checkpoints import CHECKPOINTS, PROVENANCE
from shardwise.journal.folder import KEPT_ORIGINAL, MODEL, ORIGIN
from shardwise.rl.model import files, rewriting
from shardwise.rl.model.build import on_meta
from shardwise.run import origin
from shardwise.run.origin import Provenance
from shardwise.weights.checkpoint import hub, original, quantised, safetensors
from shardwise.weights.checkpoint.assets import copy_assets, files_in_store
from shardwise.weights.checkpoint.export import DEFAULT_FILE_BYTES, ExportedWeights, Saved, new_folder, weights_of
from shardwise.weights.checkpoint.original import Original
from shardwise.weights.checkpoint.places import Place, Url, download, size_of, store_failures
from shardwise.weights.store import is_url

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions:
    dtype: str
    budget: int
    file_bytes: int | None = None  # by default the original's own files, if the dtype is the same
    model: str | None = None  # hub name, folder or URL, in place of the run's
    merge: bool = False


def export(checkpoint: Place, out: Place, options: ExportOptions) -> None:
    with store_failures():
        is_taken = out.exists() if isinstance(out, Url) else out.exists() and (not out.is_dir() or any(out.iterdir()))
    if is_taken:
        raise InputError(f"{out} exists and is not an empty folder")
    with _exporting(Saved(checkpoint), options) as exporter:
        exporter.write(out)


def export_as_model(checkpoint: Place, folder: Path, budget: int, *, weights: bool) -> Provenance | None:
    """Fill a folder with the whole model in fp32, for another run. Without `weights`, with only its other files."""
    saved = Saved(checkpoint)
    with _exporting(saved, ExportOptions("float32", budget, merge=bool(saved.lora))) as exporter:
        return exporter.fill_as_model(folder, weights)


@contextmanager
def _exporting(saved: Saved, options: ExportOptions) -> Iterator["_Export"]:
    with store_failures(), tempfile.TemporaryDirectory(prefix="shardwise-") as downloads:
        yield _Export(saved, options, Path(downloads))


class _Export:
    def __init__(self, saved: Saved, options: ExportOptions, downloads: Path) -> None:
        """`downloads` takes the files of a run or a model that lie in a store."""
        if options.merge and not saved.lora:
            raise InputError(f"--merge is for a LoRA run, and {saved.folder} holds a whole model")
        self._saved, self._options, self._downloads = saved, options, downloads
        self._adapter = None if options.merge else saved.lora  # if that alone is exported
        run = saved.folder.parent.parent
        self._home = run if saved.folder.parent.name == CHECKPOINTS and (run / MODEL).is_dir() else None
        self._run = self._download_run(self._home) if isinstance(self._home, Url) else self._home
        self._provenance = self._read_provenance()
        self._named = self._locate(options.model, weights=not self._adapter) if options.model else None

    def _download_run(self, run: Url) -> Path:
        """What an export reads of a run folder."""
        sizes = {f"{MODEL}/{name}": size for name, size in (run / MODEL).objects().items()}
        download(run, {**sizes, ORIGIN: size_of(run / ORIGIN)}, self._downloads / "run")
        return self._downloads / "run"

    def _locate(self, model: str, revision: str | None = None, *, weights: bool = True) -> Path:
        if not is_url(model):
            return files.locate(model, revision, weights=weights)
        folder, into = Url.open(model), self._downloads / "model"
        if not (folder / "config.json").is_file():
            raise InputError(f"{folder} has no config.json")
        download(folder, files_in_store(folder, weights=weights), into)
        return into

    def write(self, out: Place) -> None:
        base = self._base_to_merge() if self._options.merge else None
        assets = base or self._named or (self._run / MODEL if self._run else None)
        with new_folder(out) as folder:
            self._fill(folder, base, assets)
        self._report_prompting()
        if assets is None:
            log.warning("the export has no tokenizer, as the checkpoint is not in a run folder; name one with --model")

    def fill_as_model(self, folder: Path, weights: bool) -> Provenance | None:
        base = self._base_to_merge() if weights and self._options.merge else None
        assets = base or (self._run / MODEL if self._run else self._unchanged_base())
        if assets is None:
            raise InputError(
                f"{self._saved.folder} is not in a run folder, and the model that it began with is not at hand, so it "
                "has no tokenizer; make a model of it with `shardwise export --model`"
            )
        if weights:
            self._fill(folder, base, assets)
        else:
            self._write_assets(folder, assets)
            self._write_run_changes(folder)
        return self._provenance

    def _fill(self, folder: Path, base: Path | None, assets: Path | None) -> None:
        options, followed = self._options, self._original(base)
        same_dtype = followed.form.dtype == options.dtype
        own_files = bool(followed.files) and same_dtype and options.file_bytes is None
        dtype, budget = options.dtype, options.budget
        with weights_of(self._saved, followed, dtype, budget, merge=options.merge, scratch=folder) as weights:
            self._write_assets(folder, assets)
            rewriting.set_dtype(folder, options.dtype, as_original=bool(followed.files) and same_dtype)
            if own_files or self._adapter:
                weights.write(folder)
            else:
                weights.write_regrouped(folder, options.file_bytes or DEFAULT_FILE_BYTES)
                rewriting.use_usual_weight_files(folder)
            self._write_run_changes(folder)
            self._report_rounding(weights, base, followed)

    def _base_name(self) -> str:
        """The hub name, folder or URL of the adapters' base."""
        assert self._saved.lora
        if self._provenance and self._provenance.model_is_kept:
            return str(self._home / BASE_MODEL) if self._home else self._provenance.model
        return self._saved.lora.base

    def _read_provenance(self) -> Provenance | None:
        """A checkpoint of the first release leaves it to its run folder, and one of `shardwise.save` has none."""
        if PROVENANCE in self._saved.extra:
            return msgspec.convert(self._saved.extra[PROVENANCE], Provenance)
        recorded = origin.read(self._run) if self._run else None
        return recorded.provenance() if recorded else None

    def _base_to_merge(self) -> Path:
        recorded, provenance = self._base_name(), self._provenance
        base = self._named or self._locate(recorded, provenance.commit if provenance else None)
        if not provenance:
            log.warning("%s does not record its base's files, so %s is taken on trust", self._saved.folder, base)
        elif changed := provenance.changes_in(base):
            if self._named is None or self._named.resolve() == Path(recorded).resolve():
                raise InputError(
                    f"the adapters cannot be merged into {base}, because these have changed since the run began: "
                    f"{listed(changed)}. Put them back, or name a copy of the original with --model"
                )
            log.warning(
                "%s is not the model that the adapters were trained on: these differ: %s", base, listed(changed)
            )
        return base

    def _unchanged_base(self) -> Path | None:
        """The folder that the run began with, if that is still to be had without a download."""
        if not self._provenance:
            return None
        path = self._provenance.model_for(self._run)
        own = Path(path) if Path(path).is_dir() else hub.cached(path, self._provenance.commit)
        return next((each for each in (own, self._named) if each and not self._provenance.changes_in(each)), None)

    def _original(self, base: Path | None) -> Original:
        """The files whose form the export takes."""
        if self._adapter:
            return self._saved.own_form()
        if base:
            return _original_in(base)
        found = self._find_original()
        if found and found.form.fits(self._saved.weights):
            return found
        log.warning(
            "no original weight files that match this checkpoint were found, so any tensors that they had beyond the "
            "trained ones are missing from the export; name the original with --model"
        )
        return self._saved.own_form()

    def _find_original(self) -> Original | None:
        if self._run and (self._run / KEPT_ORIGINAL).is_dir():
            return original.read_kept(self._run / KEPT_ORIGINAL)
        folder = self._unchanged_base() or self._named
        if not (folder and safetensors.has_weights(folder)):
            return None
        try:
            return _original_in(folder)
        except InputError as error:  # `shardwise.save` also takes models that a run does not, such as encoders
            log.warning("the export cannot follow the weight files in %s: %s", folder, error)
            return None

    def _write_assets(self, folder: Path, assets: Path | None) -> None:
        if assets:
            copy_assets(assets, folder)
        else:
            for name in ("config", "generation_config"):
                if self._saved.facts.get(name):
                    rewriting.write_json(folder / f"{name}.json", self._saved.facts[name])
        if quantised.is_dequantised(folder) and not any(map(quantised.is_raw, self._saved.weights)):
            rewriting.drop_quantisation(folder)
            if self._adapter:
                log.info("the adapters were trained on the dequantised weights of a quantised base")
            else:
                log.info("the model came quantised; these weights are not, and their config.json says so")
        if self._adapter:
            (folder / "config.json").unlink(missing_ok=True)  # or it would pass for a whole model
            commit = self._provenance.commit if self._provenance else None
            base = {"base_model_name_or_path": self._base_name(), "revision": commit}
            rewriting.write_json(folder / self._adapter.CONFIG, self._adapter.peft_config() | base)
        else:
            (folder / files.ADAPTER_CONFIG).unlink(missing_ok=True)  # or transformers would look for that adapter

    def _write_run_changes(self, folder: Path) -> None:
        if not self._provenance:
            return
        settings: dict[str, Any] = self._provenance.settings
        if self._provenance.template is not None:
            rewriting.set_template(folder, self._provenance.template)
        if settings.get("model.context"):
            rewriting.extend_context(folder, settings["model.context"])
        if settings.get("model.image_options"):
            rewriting.set_image_options(folder, settings["model.image_options"])

    def _report_prompting(self) -> None:
        if not self._provenance:
            return
        settings = self._provenance.settings
        unsaid = [key for key in ("data.system", "data.template_options") if settings.get(key)]
        if self._provenance.template is None and settings.get("data.template", "model") != "model":
            unsaid.insert(0, f"data.template={settings['data.template']}")
        if unsaid:
            log.warning(
                "the export has the model's template without the run's %s; prompt it as the run did", listed(unsaid)
            )

    def _report_rounding(self, weights: ExportedWeights, base: Path | None, followed: Original) -> None:
        dtype = self._options.dtype
        sampled_so = self._provenance and self._provenance.compute_dtype == dtype and not self._options.merge
        if dtype == "float32" or self._adapter or sampled_so:
            return
        remedy = "--dtype float32 keeps all of it"
        base = base or self._unchanged_base() or (None if self._provenance else self._named)
        if not (base and followed.files):
            if self._options.merge or any(piece.itemsize > 2 for piece in self._saved.weights):
                log.warning("rounding to %s may lose much of a small update; %s", dtype, remedy)
        elif loss := weights.rounding_loss(quantised.open_dequantised(base)):
            log.warning(
                "rounding to %s loses part of the update: it undoes %.1f%% of the changes to the weights, and its "
                "error is %.1f%% of the update's size; %s",
                *(dtype, 100 * loss.undone, 100 * loss.error, remedy),
            )


def _original_in(folder: Path) -> Original:
    return original.of_folder(folder, on_meta(folder, torch.bfloat16))
