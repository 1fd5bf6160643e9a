"""`ws.push`."""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path

from weightsmith.diagnostics.errors import InputError, WeightsmithNote, listing, warn
from weightsmith.publishing.card import card_for, users_card
from weightsmith.publishing.contents import Contents, contents_of, is_of_a_model
from weightsmith.publishing.local_paths import PublicRecipe, publishable
from weightsmith.publishing.repository import Repository
from weightsmith.publishing.scores import scored
from weightsmith.weights.io.formats.side_files import CONFIG, PIPELINE, STANDARD_NAME
from weightsmith.weights.io.output.pipeline_files import side_files_of_components
from weightsmith.weights.io.output.record import MODEL_CARD, RECIPE, unedited_card
from weightsmith.weights.tensor.files import Folder

Upload = dict[str, Path | bytes]  # by the names in the repository

_HOME_FOLDER = re.compile(r"(?<![\w.])/(home|Users|root)/|\b[A-Za-z]:(\\+|/)Users\b")


def push(folder: str | os.PathLike[str], repository: str, *, public: bool = False) -> str:
    """Upload a saved model to the Hugging Face Hub in one commit, and return its address.

    `folder` holds a model, a pipeline or an adapter, or is a `.gguf` or `.safetensors` file.
    `repository` is `owner/name`. A new one is private unless `public` is set, and an existing one
    must already be as asked. Only the model's own files are sent, with a card.
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"Cannot push a {type(folder).__name__}. Save it, and give the path.")
    target = Repository(repository)
    # The readers' notes, such as that a file is quantised, are meant for someone who merges it.
    with warnings.catch_warnings(action="ignore", category=WeightsmithNote):
        contents = contents_of(Path(folder).expanduser())
    target.check_access()
    files = prepared(contents, target.name)
    stale: list[str] = []
    if remote := target.open(public):
        if _takes_the_models_place(contents):
            stale = _stale(remote, files)
        _spare_card(remote, contents, files)
    if stale:
        warn(f"These files of the earlier model are removed: {listing(stale)}.", WeightsmithNote)
    target.commit(files, stale)
    return target.url


def prepared(contents: Contents, name: str) -> Upload:
    """The model's files with its card and recipe. The folder itself stays as it is."""
    files = {key: publishable(key, path) for key, path in contents.files.items()}
    if contents.left_out:
        warn(
            f"These are no part of the model, and are not sent: {listing(contents.left_out)}.",
            WeightsmithNote,
        )
    if keys := [key for key, text in contents.model.metadata.items() if _HOME_FOLDER.search(text)]:
        raise InputError(
            f"The header of the weights in {contents.path} names a home folder, under "
            f"{listing(keys)}. Save them without that metadata, or use `hf upload` to send them "
            "as they are."
        )
    found = scored(contents)
    # An export has the recipe and the lineage of the merge that it was made from.
    places = [contents.path, found.merge_folder] if found else [contents.path]
    recipe = None
    if path := next((x / RECIPE for x in places if (x / RECIPE).is_file()), None):
        recipe = PublicRecipe(path.read_text(errors="replace"), str(path)).text
        files[RECIPE] = recipe.encode()
    if _has_users_card(contents):
        return files | {MODEL_CARD: users_card(contents.files[MODEL_CARD])}
    cards = (place / MODEL_CARD for place in places if (place / MODEL_CARD).is_file())
    saved = next(filter(None, (unedited_card(card.read_bytes()) for card in cards)), None)
    return files | {MODEL_CARD: card_for(contents, name.partition("/")[2], saved, recipe, found)}


def _has_users_card(contents: Contents) -> bool:
    card = contents.files.get(MODEL_CARD)
    return card is not None and unedited_card(card.read_bytes()) is None


def _takes_the_models_place(contents: Contents) -> bool:
    """A GGUF file, or weights under a name of their own, can lie beside the repository's model."""
    return contents.path.is_dir() and any(
        name in (CONFIG, PIPELINE) or STANDARD_NAME.fullmatch(name) for name in contents.files
    )


def _stale(remote: Folder, files: Upload) -> list[str]:
    """What a loader would mix with the new model. Other files, and other folders, stay."""
    folders = {name.partition("/")[0] for name in files if "/" in name}
    if PIPELINE in remote.names:
        folders.update(side_files_of_components(remote))
    stale = []
    for name in sorted(remote.names - files.keys()):
        folder, _, inner = name.partition("/")
        if is_of_a_model(name) or (folder in folders and is_of_a_model(inner)):
            stale.append(name)
    return stale


def _spare_card(remote: Folder, contents: Contents, files: Upload) -> None:
    """A card of ours replaces neither one that somebody wrote, nor that of another model."""
    if MODEL_CARD not in remote.names or _has_users_card(contents):
        return
    others = remote.names - files.keys()
    if not _takes_the_models_place(contents) and (
        PIPELINE in others or any(map(STANDARD_NAME.fullmatch, others))
    ):
        files.pop(RECIPE, None)
        reason = "describes the model that is already there"
    elif unedited_card(remote.file(MODEL_CARD).read()) is None:
        reason = "was written or edited by somebody"
    else:
        return
    del files[MODEL_CARD]
    warn(f"The repository's card is kept, as it {reason}.", WeightsmithNote)
