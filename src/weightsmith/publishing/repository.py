"""The requests of an upload, and what a user can do when one fails."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from weightsmith.diagnostics.errors import InputError, OutputError, WeightsmithError
from weightsmith.weights.io.hub import HubFolder
from weightsmith.weights.io.hub_failures import described, endpoint, status_of
from weightsmith.weights.io.hub_names import is_address, parse_address

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN to a token that may write."


class Repository:
    """Making one asks nothing of the Hub, and refuses what would fail there for certain."""

    def __init__(self, name: str) -> None:
        self.name = _repository_id(name)
        self.url = f"{endpoint()}/{self.name}"
        self._api = HfApi(library_name="weightsmith")
        self._commit: str | None = None

    def check_access(self) -> None:
        if constants.HF_HUB_OFFLINE:
            raise InputError("Offline mode is on. Unset HF_HUB_OFFLINE to push.")
        if not get_token():
            raise InputError(f"Pushing needs a Hugging Face token, and there is none. {_LOG_IN}")

    def open(self, public: bool) -> HubFolder | None:
        """Create it if need be, and return what it holds. Its visibility is never changed."""
        with self._explaining():
            self._api.create_repo(self.name, private=not public, exist_ok=True)
            info = self._api.model_info(self.name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if not info.private and not public:
            raise InputError(
                f"{self.name} exists, and is public. To publish the model there, pass --public. "
                "To keep it private, choose another name."
            )
        if info.private and public:
            raise InputError(
                f"{self.name} exists, and is private. Making it public would show all of its "
                f"history, so do that yourself at {self.url}/settings, or leave out --public."
            )
        self._commit = info.sha
        if not info.siblings:
            return None
        return HubFolder(self.name, info.sha)

    def commit(self, files: Mapping[str, Path | bytes], stale: Sequence[str]) -> None:
        """It fails if somebody has committed since `open`, as other files may be stale then."""
        with self._explaining():
            additions = [CommitOperationAdd(name, source) for name, source in files.items()]
            self._api.create_commit(
                self.name,
                [*additions, *map(CommitOperationDelete, stale)],
                commit_message="Upload the model with weightsmith",
                parent_commit=self._commit,
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the HTTP library varies with huggingface_hub
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> WeightsmithError:
        status, owner = status_of(error), self.name.partition("/")[0]
        if isinstance(error, ValueError) and str(error).startswith("Invalid metadata"):
            return InputError(f"The Hub refused the card. Mend it, and push again. {error}")
        if status == 401:
            return InputError(f"The Hub does not accept your token (HTTP 401). {_LOG_IN}")
        if status in (403, 404):
            return InputError(
                f"Your token may not write to {self.name} (HTTP {status}). Check that {owner} is "
                f"you or an organisation of yours, and that it has storage left. {_LOG_IN}"
            )
        if status in (409, 412):
            return OutputError(f"{self.name} changed during the upload. Check it, and push again.")
        advice = "Check the connection, and push again; finished files are not sent twice."
        if status and status < 500 and status != 429:
            # The Hub's own reason, which unlike the error's text holds no signed address.
            advice = str(getattr(error, "server_message", None) or advice)[:300]
        return OutputError(f"The upload to {self.url} failed ({described(error)}). {advice}")


def _repository_id(text: str) -> str:
    name, revision = parse_address(text) if is_address(text) else (text, None)
    try:
        validate_repo_id(name)
    except HFValidationError:
        name = ""
    if revision or not re.fullmatch(r"[^/]+/[^/]+", name):
        raise InputError(
            f"{text!r:.120} is not a repository's name. Write OWNER/NAME, with only letters, "
            "digits, -, _ and . in each."
        )
    return name
